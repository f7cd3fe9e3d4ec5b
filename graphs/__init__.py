"""LangGraph graphs built from the programs."""
