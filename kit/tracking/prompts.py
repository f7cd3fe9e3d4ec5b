"""Instructions in MLflow's prompt registry."""

import hashlib
import re

from mlflow import MlflowClient


def registry_name(name: str) -> str:
    """`name` in the registry's alphabet. A short hash keeps apart two names that differ only in what is replaced."""
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", name.replace("->", " to "))[:200]
    return name if readable == name else f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def register(client: MlflowClient, run_id: str, *, name: str, instructions: str) -> None:
    key = registry_name(name)
    version = client.load_prompt(f"prompts:/{key}@latest", allow_missing=True, cache_ttl_seconds=0)
    if version is None or version.template != instructions:
        version = client.register_prompt(key, instructions, tags={"kit.predictor": name})
    client.link_prompt_version_to_run(run_id, version)
