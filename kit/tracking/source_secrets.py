"""Finding a key in a source file before the file leaves the machine."""

import ast
import tokenize
from collections.abc import Iterator
from pathlib import Path

from kit.errors import KitError
from kit.redaction import SHORTEST_SECRET, Redactor, is_secret_field
from kit.sources import parse


def refuse_secrets(file: Path) -> None:
    """Masking a key would break the code, so a file that holds one is not logged at all."""
    redactor = Redactor()
    for line, name, text in _literals(file):
        if redactor.text(text) != text or (len(text) >= SHORTEST_SECRET and is_secret_field(name, text)):
            raise KitError(f"{file}, line {line}, holds a key or password. Read it from an environment variable.")


def _literals(file: Path) -> Iterator[tuple[int, str, str]]:
    """Each string and comment with its line, and again with the name that it is given to, if any."""
    for node in ast.walk(parse(file)):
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
