"""Skills: folders with a SKILL.md, of which a model sees only the name and description until it loads one."""

import json
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import yaml

from kit.errors import KitError
from kit.files import read_text
from kit.runtime.tools import Tool, ToolError, tool

MAX_BYTES = 1_000_000
MAX_HEADER = 20_000
MAX_FILES_LISTED = 100
_HEADER = re.compile(r"\s*-{3,}[ \t]*\n(.*?)^-{3,}[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_PLAIN_LINE = re.compile(
    r"^(description)[ \t]*:[ \t]*(?![\s\"'|>])(.+(?:\n+[ \t]+\S.*)*)", re.IGNORECASE | re.MULTILINE
)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    instructions: str
    folder: Path


class Skills:
    """The skills in `directory`, one a subfolder. Give a model `.tool`, whose description lists them."""

    def __init__(self, directory: str | PathLike[str]) -> None:
        root = Path(directory)
        if not root.is_dir():
            raise KitError(f"{root} is not a folder. Skills are read from FOLDER/NAME/SKILL.md.")
        self.by_name: dict[str, Skill] = {}
        for path in sorted(path for path in (*root.glob("*"), *root.glob("*/*")) if path.name.lower() == "skill.md"):
            skill = read_skill(path)
            if (first := self.by_name.setdefault(skill.name.casefold(), skill)) is not skill:
                raise KitError(f"{first.folder} and {skill.folder} both hold a skill named {skill.name}. Rename one.")
        if not self.by_name:
            raise KitError(f"{root} holds no skills. Each is a subfolder with a SKILL.md.")
        self.catalogue = "\n".join(f"- {skill.name}: {skill.description}" for skill in self.by_name.values())
        description = (
            f"Load a skill's instructions before doing its task, or one of its files. Skills:\n{self.catalogue}"
        )
        self.tool: Tool = tool(self._load, name="load_skill", description=description, max_output=40_000)

    def _load(self, name: str, file: str = "") -> str:
        skill = self.by_name.get(name.strip().casefold())
        if skill is None:
            raise ToolError(f"There is no skill named {name}. The skills are:\n{self.catalogue}")
        if not file:
            files = [path for path in _files(skill.folder) if path.lower() != "skill.md"][:MAX_FILES_LISTED]
            return skill.instructions + (f"\n\nFiles of this skill: {', '.join(files)}" if files else "")
        if not _is_offered(skill.folder, skill.folder / file):
            raise ToolError(f"The skill {skill.name} has no file {file}.")
        try:
            return _text(skill.folder / file)
        except KitError as error:
            raise ToolError(f"{file} is not a text file of at most {MAX_BYTES:,} bytes.") from error


def read_skill(path: Path) -> Skill:
    folder = path.parent.resolve()
    if not path.resolve().is_relative_to(folder):
        raise KitError(f"{path} links to a file outside its folder. Copy the file in, or link the whole folder.")
    parts = _HEADER.match(_text(path))
    if parts is None or len(parts[1]) > MAX_HEADER:
        raise KitError(f"{path} must start with a short header between two `---` lines, with a name and a description.")
    header = _header(parts[1].replace("\N{NO-BREAK SPACE}", " "), path)
    name, description = header.get("name") or folder.name, header.get("description")
    if not (isinstance(name, str) and isinstance(description, str) and description.strip()):
        raise KitError(f"The header of {path} needs a `description:` that says when to use the skill, as text.")
    return Skill(name.strip(), " ".join(description.split()), parts[2].strip(), folder)


def _header(text: str, path: Path) -> dict[str, object]:
    try:
        fields = yaml.load(text, yaml.BaseLoader)  # every value is text
    except yaml.YAMLError, RecursionError:
        fields = None
    try:
        if not isinstance(fields, dict):
            # People write "description: Use when: ...", which is no YAML. Quoted, it is.
            text = re.sub(r"^(\w+):(?=\S)", r"\1: ", text, flags=re.MULTILINE)
            quoted = _PLAIN_LINE.sub(lambda line: f"{line[1]}: {json.dumps(line[2], ensure_ascii=False)}", text)
            fields = yaml.load(quoted, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise KitError(f"The header of {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(fields, dict):
        raise KitError(f"The header of {path} must be lines of `key: value`.")
    return {key.lower(): value for key, value in fields.items()}


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise KitError(f"{path} is over {MAX_BYTES:,} bytes. Move the details into files beside it.")
        return "\n".join(read_text(path)[0].splitlines())
    except OSError as error:
        raise KitError(f"Cannot read {path}: {error.strerror}.") from error


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if _is_offered(folder, path))


def _is_offered(folder: Path, path: Path) -> bool:
    """A file inside the folder, also after following links, and not a hidden one such as `.env`."""
    try:
        real = path.resolve()
        return real.is_file() and not any(part.startswith(".") for part in real.relative_to(folder).parts)
    except OSError, ValueError, RuntimeError:
        return False
