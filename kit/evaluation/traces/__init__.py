"""Rows from production traces: reading them, the columns that they add, and splitting them by thread."""
