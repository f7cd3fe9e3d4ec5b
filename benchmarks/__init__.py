"""Each figure in the docs, beside its baseline."""
