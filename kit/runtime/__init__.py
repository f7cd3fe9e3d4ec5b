"""Durable runs: checkpoints, threads, tools and context."""
