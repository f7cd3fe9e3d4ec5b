"""Models, their usage and budgets."""
