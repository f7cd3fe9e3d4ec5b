"""Saved programs in MLflow: in a compile's run, or as a version in the model registry that an alias points to."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kit.bridge.saved import VERSION, SavedProgram
from kit.errors import KitError
from kit.files import parse_versioned
from kit.tracking.recorded import chosen_client, read_artifact

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

ARTIFACT = "program.json"
_REGISTERED = re.compile(r"(?:models:/)?(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")


class Stored(NamedTuple):
    saved: SavedProgram
    name: str  # Its version in the registry, or its run. Unlike an alias, it never comes to mean another program.
    version: ModelVersion | None = None


def read_program(source: str) -> Stored:
    """`source` is a run's id or the start of it, `NAME@ALIAS`, or a `runs:/` or `models:/` URI."""
    if parts := _REGISTERED.fullmatch(source):
        with registry(source) as client:
            version = find_version(client, **parts.groupdict())
            name = f"models:/{version.name}/{version.version}"
            return Stored(_download(client, str(version.source), name), name, version)
    if source.startswith("models:/"):
        with registry(source) as client:
            return Stored(_download(client, source, source), source)
    run, _, artifact = source.removeprefix("runs:/").partition("/")
    saved = _parse(read_artifact(run, artifact or ARTIFACT).encode(), f"The program of run {run}")
    made_by = saved.made_by or {}
    if made_by.get("fingerprint", saved.fingerprint()) != saved.fingerprint():
        raise KitError(
            f"Secrets were masked in the program of run {run}, so it is not the one that was tested. "
            "Use the saved file, or promote that file and use its alias."
        )
    return Stored(saved, f"runs:/{made_by.get('run_id') or run}")


def split_alias(target: str) -> tuple[str, str]:
    if not ((parts := _REGISTERED.fullmatch(target)) and parts["alias"]):
        raise KitError(f"{target!r} is not an alias. Write it as NAME@ALIAS, such as support@production.")
    return parts["name"], parts["alias"]


@contextmanager
def registry(subject: str, create: bool = False) -> Iterator[MlflowClient]:
    """Never the local folder in a server's place: an alias there could name another program."""
    with chosen_client(f"Cannot use {subject} in the model registry", create) as client:
        yield client


def aliases_of(client: MlflowClient, name: str) -> tuple[dict[str, str], dict[str, str]] | None:
    """The version of each alias, and the model's tags. None if nothing has that name."""
    from mlflow import MlflowException

    try:
        model = client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return {alias: str(version) for alias, version in model.aliases.items()}, model.tags


def find_version(client: MlflowClient, name: str, alias: str | None = None, version: str | None = None) -> ModelVersion:
    if (found := aliases_of(client, name)) is None:
        raise KitError(f"Nothing is registered as {name!r}. Register it with: kit promote PROGRAM {name}@ALIAS")
    if alias and alias not in found[0]:
        known = ", ".join(found[0]) or "none"
        raise KitError(f"{name} has no alias {alias!r} (it has: {known}). Set it: kit promote PROGRAM {name}@{alias}")
    return client.get_model_version(name, found[0][alias] if alias else str(version))


def content_hash(saved: SavedProgram) -> str:
    return hashlib.sha256(json.dumps(saved.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()


def _download(client: MlflowClient, uri: str, name: str) -> SavedProgram:
    """From a saved program itself, or from a model that `log_model` made."""
    from mlflow.artifacts import download_artifacts

    if uri.startswith("models:/m-"):
        uri = client.get_logged_model(uri.removeprefix("models:/")).artifact_location
    with tempfile.TemporaryDirectory() as folder:
        found = Path(download_artifacts(uri, dst_path=folder, tracking_uri=client.tracking_uri))
        for path in (found, found / ARTIFACT, found / "artifacts" / ARTIFACT):
            if path.is_file():
                return _parse(path.read_bytes(), name)
    raise KitError(f"{name} holds no saved program. Register one with `kit promote`.")


def _parse(content: bytes, origin: str) -> SavedProgram:
    return parse_versioned(content, origin, SavedProgram, "kit-program", VERSION)
