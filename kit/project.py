"""Starting a project from the examples."""

from pathlib import Path

from kit.files import write_atomically

FOLDERS = ("programs", "graphs", "evals")
IGNORED = "__pycache__/\n.kit/\nmlruns/\n"


def start_project(directory: str | Path) -> tuple[list[str], list[str]]:
    """Copy the examples, and return the files created and those that were already there."""
    package = Path(__file__).parent
    # A wheel carries the examples inside the package; a checkout has them beside it.
    source = package.parent if (package.parent / "pyproject.toml").is_file() else package / "starter"
    files = [file for folder in FOLDERS for file in sorted((source / folder).rglob("*")) if file.is_file()]
    contents = {
        file.relative_to(source).as_posix(): file.read_bytes() for file in files if "__pycache__" not in file.parts
    }
    created: list[str] = []
    kept: list[str] = []
    for name, content in (contents | {".gitignore": IGNORED.encode()}).items():
        target = Path(directory, name)
        if target.exists() or target.is_symlink():
            kept.append(name)
        else:
            write_atomically(target, content)
            created.append(name)
    return created, kept
