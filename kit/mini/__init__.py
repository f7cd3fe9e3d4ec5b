"""Small working versions of the frameworks, for reading. Standard library only; the rest of the kit never uses them."""
