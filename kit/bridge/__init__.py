"""Call sites, their tunings, the binder that applies them for each library, and the saved format."""
