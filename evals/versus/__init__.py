"""The same work on the minis and on the real frameworks: python -m evals.versus"""
