"""The trained weights of a saved program. They lie beside it, whether in a folder, a run or a logged model."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from kit.bridge.saved import SavedProgram, is_in_mlflow
from kit.errors import KitError
from kit.models.local import trained
from kit.tracking import registry


def weights_of(saved: SavedProgram, source: str | os.PathLike[str]) -> list[Path]:
    """`source` is where the program was read from. What is in MLflow is downloaded once."""
    wanted = saved.weights()
    if is_in_mlflow(source):
        return [_downloaded(name, sha256, os.fspath(source)) for name, sha256 in wanted.items()]
    folders = [Path(source).parent, Path(source).resolve().parent]
    return [trained.find(name, sha256, folders) for name, sha256 in wanted.items()]


def _downloaded(model: str, sha256: str, source: str) -> Path:
    from mlflow.artifacts import download_artifacts

    kept = trained.trained_folder() / "downloaded"
    with suppress(KitError):
        return trained.find(model, sha256, [kept])
    stored, name = registry.read_program(source), trained.file_name(model)
    uri = str(stored.version.source if stored.version else stored.name).removesuffix(f"/{registry.ARTIFACT}")
    with (
        registry.registry(f"the trained weights {name} of {source}") as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        if uri.startswith("models:/m-"):
            uri = f"{client.get_logged_model(uri.removeprefix('models:/')).artifact_location}/artifacts"
        file = download_artifacts(f"{uri}/{name}", dst_path=folder, tracking_uri=client.tracking_uri)
        trained.copy_into(kept, trained.find(model, sha256, [Path(file).parent]))
    return kept / name
