"""Where the kit reaches into LangChain."""
