"""The classic effects of tuning prompts, measured on the multi-hop task: python -m evals.lessons"""
