"""Preparing a compile that searches over the graph's options too. `race/graph_options.py` races them."""

from collections.abc import Sequence
from typing import Any

import dspy

from kit.bridge.catalog import Catalog
from kit.bridge.graph_builder import Space, checked_space
from kit.errors import KitError
from kit.evaluation.discovery import explore
from kit.evaluation.labelled_demos import Probe
from kit.evaluation.program import GraphProgram
from kit.optimize.race import Race
from kit.optimize.race.graph_options import each_value_alone


def with_space(student: GraphProgram, space: Space | None, optimizer: Any) -> GraphProgram:
    """The student on the graph that the search starts from. Each value is built now, before any call is paid for."""
    if space is None or space == {}:
        return student
    values = checked_space(student.builder and student.builder.function, space, student.graph_options)
    if not isinstance(optimizer, Race):
        raise KitError(
            "Only Race searches a `space`. Leave `optimizer` out, or compile `result.program` with it after."
        )
    start = student.built_with(student.graph_options | {name: each[0] for name, each in values.items()})
    start.catalog, start.space = Catalog(start.narrowed().catalog.functions, student.sites), values
    for options in each_value_alone(start):
        start.built_with(options)
    return start


def explore_values(student: GraphProgram, rows: Sequence[dspy.Example], workers: int, metric: Any) -> list[Probe]:
    """Run the rows with each other value, so that the student knows the call sites that only those graphs have."""
    start, probes = student.graph_options, list[Probe]()
    for options in each_value_alone(student):
        student.graph_options = options
        probes = explore(student, rows, workers, metric, probes)
    student.graph_options = start
    return probes
