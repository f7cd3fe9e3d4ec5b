"""Compiling, and the Race optimizer."""
