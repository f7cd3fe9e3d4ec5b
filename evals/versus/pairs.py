"""What a pair is, and how its two sides are compared and measured."""

import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import kit

TIMED_STEPS = 100
Work = Callable[[int], object]  # Takes that many steps, each of which does nothing.


@dataclass(frozen=True)
class Check:
    """Holds when both sides gave equal results, and gave some. `unit` is what their length counts."""

    claim: str
    mini: Sequence[Any]
    real: Sequence[Any]
    unit: str


class Figure(NamedTuple):
    """Shown, not judged."""

    what: str
    mini: str
    real: str


@dataclass(frozen=True)
class Side:
    modules: Sequence[str]  # The modules or packages whose lines are counted.
    imports: str  # The statement that is timed in a new process.
    work: Callable[[Path], AbstractContextManager[Work]]  # Given an empty folder; setting up is not timed.


@dataclass(frozen=True)
class Pair:
    name: str
    checks: Callable[[Path], Iterable[Check | Figure]]  # Given an empty folder. DSPy's model is the run's.
    mini: Side
    real: Side
    step: str
    only_real: str


@dataclass(frozen=True)
class Row:
    pair: str
    compared: str
    mini: str
    real: str
    agrees: bool | None = None
    detail: str = ""


def compare(pair: Pair) -> Iterator[Row]:
    """A side that raises is a disagreement too, and the other pairs still run."""
    try:
        with TemporaryDirectory() as folder:
            for found in pair.checks(Path(folder)):
                yield _judge(pair.name, found) if isinstance(found, Check) else Row(pair.name, *found)
    except kit.KitError:
        raise
    except Exception:
        yield Row(pair.name, "Runs without an error", "", "", False, traceback.format_exc())


def _judge(pair: str, check: Check) -> Row:
    detail = difference(check.mini, check.real) or ("" if check.real else "Neither side gave anything to compare.")
    mini, real = (f"{check.unit}: {len(side):,}" for side in (check.mini, check.real))
    return Row(pair, check.claim, mini, real, not detail, detail)


def difference(mini: Any, real: Any, place: str = "") -> str:
    """Where two values first differ, or nothing."""
    if mini == real:
        return ""
    inner: Iterable[tuple[Any, Any, Any]] = ()
    if isinstance(mini, Mapping) and isinstance(real, Mapping):
        inner = ((key, mini[key], real[key]) for key in mini if key in real)
    elif isinstance(mini, list | tuple) and isinstance(real, list | tuple):
        inner = zip(range(len(mini)), mini, real, strict=False)
    deeper = next(filter(None, (difference(ours, theirs, f"{place}[{key!r}]") for key, ours, theirs in inner)), "")
    return deeper or f"At {place or 'the top'}:\n  mini: {mini!r:.600}\n  real: {real!r:.600}"


def measure(pair: Pair) -> Iterator[Row]:
    sides = pair.mini, pair.real
    for what, cell in (
        ("Lines of code", lambda side: f"{lines_of_code(side.modules):,}"),
        ("Import, CPU ms", lambda side: f"{_import_seconds(side) * 1e3:,.0f}"),
        (f"{pair.step}, CPU µs", lambda side: f"{_step_seconds(side) * 1e6:,.0f}"),
    ):
        yield Row(pair.name, what, cell(sides[0]), cell(sides[1]))
    yield Row(pair.name, "Only the real one gives", "", pair.only_real)


def lines_of_code(modules: Iterable[str]) -> int:
    """Lines of Python that are not blank."""
    files: list[Path] = []
    for name in modules:
        spec: Any = find_spec(name)
        folders = spec.submodule_search_locations
        files += [file for folder in folders for file in Path(folder).rglob("*.py")] if folders else [Path(spec.origin)]
    return sum(bool(line.strip()) for file in files for line in file.read_bytes().splitlines())


def _import_seconds(side: Side) -> float:
    code = f"import time; before = time.process_time(); {side.imports}; print(time.process_time() - before)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, cwd=Path(__file__).parents[2])
    return float(done.stdout.split()[-1])


def _step_seconds(side: Side) -> float:
    """The best of three, so that first-call costs and a stray garbage collection do not count."""
    timings = []
    with TemporaryDirectory() as folder, side.work(Path(folder)) as work:
        for _ in range(3):
            before = time.process_time()
            work(TIMED_STEPS)
            timings.append(time.process_time() - before)
    return min(timings) / TIMED_STEPS
