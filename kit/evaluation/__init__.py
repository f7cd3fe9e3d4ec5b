"""Examples, the row runner, graders, statistics and reports."""
