"""Store namespaces made from names that people choose."""

import hashlib

Namespace = tuple[str, ...]


def namespace_of(kind: str, *names: str) -> Namespace:
    """Hashed, because a store's labels cannot hold every character and no name may pass for another."""
    return (kind, *(hashlib.sha256(name.encode()).hexdigest()[:32] for name in names))
