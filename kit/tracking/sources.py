"""The project's own source files that a graph needs, checked for keys before they leave the machine."""

import ast
import tokenize
from collections.abc import Iterator
from pathlib import Path

from kit.errors import KitError
from kit.redaction import SHORTEST_SECRET, Redactor, is_secret_field


def import_root(file: Path) -> Path:
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def module_name(file: Path) -> str:
    return ".".join(file.relative_to(import_root(file)).with_suffix("").parts)


def project_files(entry: Path) -> dict[Path, Path]:
    """`entry` and what it imports from beside it or from the working folder, by path from the import root."""
    roots = (import_root(entry), Path.cwd())
    found: dict[Path, Path] = {}
    waiting = [entry.relative_to(roots[0]), *_candidates(module_name(entry).split("."))]
    while waiting:
        relative = waiting.pop()
        file = next((root / relative for root in roots if (root / relative).is_file()), None)
        if file and relative not in found and relative.parts[0] != "kit":
            found[relative] = file
            waiting += [each for parts in _imports(file, relative.parts[:-1]) for each in _candidates(parts)]
    return found


def _candidates(parts: list[str]) -> Iterator[Path]:
    for length in range(1, len(parts) + 1):
        yield Path(*parts[:length], "__init__.py")
        yield Path(*parts[: length - 1], f"{parts[length - 1]}.py")


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[list[str]]:
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise KitError(f"{file}, line {error.lineno}, is not valid Python: {error.msg}.") from None


def refuse_secrets(file: Path) -> None:
    """Masking a key would break the code, so a file that holds one is not logged at all."""
    redactor = Redactor()
    for line, name, text in _literals(file):
        if redactor.text(text) != text or (len(text) >= SHORTEST_SECRET and is_secret_field(name, text)):
            raise KitError(f"{file}, line {line}, holds a key or password. Read it from an environment variable.")


def _literals(file: Path) -> Iterator[tuple[int, str, str]]:
    """Each string and comment with its line, and again with the name that it is given to, if any."""
    for node in ast.walk(_parse(file)):
        for name, value in _named_values(node):
            if isinstance(value, ast.Constant) and isinstance(value.value, str):
                yield value.lineno, name, value.value
    with file.open("rb") as source:
        tokens = tokenize.tokenize(source.readline)
        yield from ((token.start[0], "", token.string) for token in tokens if token.type == tokenize.COMMENT)


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    yield "", node
    if isinstance(node, ast.keyword):
        yield node.arg or "", node.value
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        yield ast.unparse(target).rstrip("'\"]"), node.value
    elif isinstance(node, ast.Dict):
        yield from (
            (ast.unparse(key).strip("'\""), value) for key, value in zip(node.keys, node.values, strict=True) if key
        )
