"""Seeded one-line Python functions, each with a description, a wrong version and tests that no agent is shown."""

import random
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from kit.runtime.shell import shell
from kit.runtime.tools import Failure

TIMEOUT_SECONDS = 10
# In KiB: 1 GB of memory, and 1 MB a file.
_LIMITS = "ulimit -v 1000000 2>/dev/null; ulimit -f 1000"
_THINGS = ["bolt", "cargo", "crate", "fuel", "grain", "lamp", "ore", "parcel", "rope", "seat", "ticket", "tile"]
_ENDINGS = ["check", "figure", "level", "mark", "rule", "value"]
_NUMBERS, _TEXTS = list(range(-2, 25)), ["", "ab", "abcdefghijklmnop"]
# The parameter, the description, the right and the wrong expression, and what the tests expect.
_KINDS: list[tuple[str, str, str, str, Callable[[Any, int], Any]]] = [
    ("n", "n plus {k}", "n + {k}", "n - {k}", lambda n, k: n + k),
    ("n", "n times {k}", "n * {k}", "n + {k}", lambda n, k: n * k),
    ("n", "whether n is greater than {k}", "n > {k}", "n < {k}", lambda n, k: n > k),
    ("text", "the first {k} characters of text", "text[:{k}]", "text[{k}:]", lambda text, k: text[:k]),
    ("n", "the larger of n and {k}", "max(n, {k})", "min(n, {k})", lambda n, k: max(n, k)),
    ("n", "the remainder of n divided by {k}", "n % {k}", "n // {k}", lambda n, k: n % k),
]


class Function(NamedTuple):
    name: str
    parameter: str
    returns: str
    right: str
    wrong: str
    tests: list[tuple[Any, Any]]


def generate(count: int, seed: int = 0) -> list[Function]:
    """The six kinds in turn. No two functions share a name or a description."""
    rng = random.Random(seed)
    names = rng.sample(["_".join(parts) for parts in product(_THINGS, _ENDINGS)], count)
    constants = [rng.sample(range(2, 14), 12) for _ in _KINDS]
    functions = []
    for number, name in enumerate(names):
        parameter, returns, right, wrong, expect = _KINDS[number % len(_KINDS)]
        k = constants[number % len(_KINDS)].pop()
        right, wrong = (f"def {name}({parameter}):\n    return {body.format(k=k)}\n" for body in (right, wrong))
        tests = [(given, expect(given, k)) for given in (_NUMBERS if parameter == "n" else _TEXTS)]
        functions.append(Function(name, parameter, returns.format(k=k), right, wrong, tests))
    return functions


def failed_test(files: Mapping[str, str], path: str, name: str, tests: list[tuple[Any, Any]]) -> str | None:
    """Call the function `name` of the file `path`, and say what is wrong with it, if anything.

    It runs in a throwaway folder, with a timeout and no inherited variables but the path and the locale. It is given
    the arguments but never the expected results, so exiting early or printing "passed" earns nothing. That stops
    accidents; it is not a sandbox against hostile code.
    """
    arguments, expected = [given for given, _ in tests], [result for _, result in tests]
    script = f"import runpy; f = runpy.run_path({path!r})[{name!r}]; print('\\n' + repr([f(x) for x in {arguments!r}]))"
    with tempfile.TemporaryDirectory() as folder:
        for file, text in files.items():
            Path(folder, file).write_bytes(text.encode(errors="replace"))
        run = shell(folder, approve=False, timeout=TIMEOUT_SECONDS)
        output = run(f"{_LIMITS}; {shlex.join([sys.executable, '-E', '-S', '-B', '-c', script])}")
    if isinstance(output, Failure):
        return f"{name} did not finish in {TIMEOUT_SECONDS} seconds."
    last_lines = output.splitlines()[-2:]
    return None if last_lines[-1:] == [repr(expected)] else f"{name} fails its tests: {' '.join(last_lines)[-200:]}"
