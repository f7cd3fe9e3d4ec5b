"""Where the kit reaches into DSPy."""
