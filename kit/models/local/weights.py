"""Finding a model's GGUF file: on disk, on the Hugging Face hub, or by converting a checkpoint once."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from kit.files import drafting
from kit.models.failures import ModelSetupError
from kit.models.identity import digest

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_CONVERSION_VERSION = 1
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.IGNORECASE)
_SETTINGS_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "*.jinja"]
_PREFERRED = ("q8_0", "q4_k_m", "q4_0")


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KIT_CACHE_DIR") or home / "langgraph-dspy-kit")


def checked_source(name: str) -> str:
    """An absolute path or a hub name. This touches no network."""
    path = Path(name).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelSetupError(f"{path} is not a GGUF file. Name a GGUF file, a checkpoint folder or a hub id.")
    if path.is_file() or (path / "config.json").is_file():
        return str(path.resolve())
    hub = _HUB_NAME.fullmatch(name)
    if not hub or hub[1].lower().endswith(".gguf"):
        raise ModelSetupError(f"There is no model at {name!r}. Name a GGUF file or a hub id like {DEFAULT_MODEL}.")
    return name


def version_of(source: str) -> str:
    """Changes when the weights do."""
    path = Path(source)
    files = [] if not path.is_absolute() else sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return digest([source, _CONVERSION_VERSION, [(file.stat().st_size, file.stat().st_mtime_ns) for file in files]])


def converted_file(source: str) -> Path:
    return cache_folder() / "models" / f"{Path(source).name}-{version_of(source)[:12]}.gguf"


def gguf_file(source: str) -> Path:
    path = Path(source)
    if path.is_absolute() and path.is_file():
        return path
    converted = converted_file(source)
    if converted.exists():
        return converted
    found = path if path.is_absolute() else _fetch(source)
    if found.is_dir():
        _convert_once(found, converted, source)
    return converted if found.is_dir() else found


def checkpoint_folder(source: str) -> Path:
    """The safetensors that a model is trained from."""
    found = Path(source) if Path(source).is_absolute() else _fetch(source)
    if not found.is_dir():
        raise ModelSetupError(
            f"{source} is no checkpoint, and a GGUF file cannot be trained. Name a SmolLM2 checkpoint's folder or hub "
            f"id, such as local:{DEFAULT_MODEL}."
        )
    return found


def _convert_once(folder: Path, target: Path, name: str) -> None:
    from kit.models.local.convert import check_convertible, convert

    check_convertible(folder, name)
    write_once(target, lambda draft: convert(folder, draft))


def write_once(target: Path, write: Callable[[Path], None]) -> None:
    """Of several processes, one writes the file and the others wait for it."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                with drafting(target, target.with_suffix(".draft")) as draft:  # One name, so a kill leaves one draft.
                    write(draft)
    except OSError as error:
        raise ModelSetupError(
            f"Cannot write {target}: {error}. Set KIT_CACHE_DIR to a place with free space."
        ) from error


def _fetch(name: str) -> Path:
    """A GGUF file or a checkpoint folder. The hub is asked only when its cache holds neither."""
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    owner, model, *inside = name.split("/")
    repository, wanted = f"{owner}/{model}", "/".join(inside)
    with suppress(LocalEntryNotFoundError):
        if wanted:
            return Path(hub.hf_hub_download(repository, wanted, local_files_only=True))
        folder = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns="*.gguf"))
        if chosen := _choose([str(file.relative_to(folder)) for file in folder.rglob("*.gguf")]):
            return folder / chosen
        if all((folder / file).exists() for file in ("model.safetensors", *_SETTINGS_FILES[:3])):
            return folder
    with downloading(name, "a file on this machine: local:FILE.gguf"):
        return _download(repository, wanted)


@contextmanager
def downloading(name: str, alternative: str) -> Iterator[None]:
    try:
        yield
    except ModelSetupError:
        raise
    except Exception as error:
        raise ModelSetupError(
            f"Cannot download {name} from the Hugging Face hub ({str(error).strip().splitlines()[0]}). Check the name "
            f"and the connection, or name {alternative}."
        ) from None  # not an outage to wait out


def _download(repository: str, wanted: str) -> Path:
    import huggingface_hub as hub

    from kit.models.local.convert import check_convertible

    if wanted := wanted or _choose(hub.list_repo_files(repository)):
        return Path(hub.hf_hub_download(repository, wanted))
    # The small files first: a model that cannot be converted is refused before gigabytes are fetched.
    check_convertible(Path(hub.snapshot_download(repository, allow_patterns=_SETTINGS_FILES)), repository)
    return Path(hub.snapshot_download(repository, allow_patterns=[*_SETTINGS_FILES, "model*.safetensors"]))


def _choose(files: list[str]) -> str:
    whole = sorted(file for file in files if file.endswith(".gguf") and not re.search(r"-of-\d+|mmproj", file))
    preferred = (file for kind in _PREFERRED for file in whole if kind in file.lower())
    return next(preferred, whole[0] if whole else "")
