"""A graph as a workflow, with its nodes as activities."""
