"""Where the kit reaches into LangGraph."""
