"""One script a graph: its data, its metric and its task."""
