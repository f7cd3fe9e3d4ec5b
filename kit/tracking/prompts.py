"""Names in MLflow's prompt registry."""

import hashlib
import re


def registry_name(name: str) -> str:
    """`name` in the registry's alphabet. A short hash keeps apart two names that differ only in what is replaced."""
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", name.replace("->", " to "))[:200]
    return name if readable == name else f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
