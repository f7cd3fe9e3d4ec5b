"""Rows that are whole conversations: who plays the user, the turns of one run, and its transcript."""
