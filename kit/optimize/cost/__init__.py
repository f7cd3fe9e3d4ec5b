"""Giving each call site a model of its own, for the best score or the least cost."""
