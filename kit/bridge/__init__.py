"""A graph as a DSPy program: binding, nodes and saved programs."""
