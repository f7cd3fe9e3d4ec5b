"""Evaluating and compiling on workers: one small workflow a row."""
