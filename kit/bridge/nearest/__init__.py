"""Nearest demos and shortcuts at a call site. A program with no pool imports none of this."""
