"""Call sites whose fields are not columns, such as a chat model's. Their stand-ins say what a row means to them."""

from collections.abc import Mapping
from typing import Any

import dspy

from kit.evaluation.rows import Row
from kit.optimize.labels import Tag


class SiteLabels:
    def __init__(self, student: dspy.Module) -> None:
        self.sites = {name: site for name, site in student.named_predictors() if hasattr(site, "labelled_demo")}

    def of_demo(self, name: str, demo: Mapping[str, Any] | None) -> tuple[Tag, ...]:
        label_of = getattr(self.sites.get(name), "label_of", None)
        label = label_of(demo) if label_of and demo is not None else None
        return () if label is None else ((name, label),)

    def of_row(self, example: dspy.Example) -> tuple[Tag, ...]:
        return tuple(
            tag for name, site in self.sites.items() for tag in self.of_demo(name, site.labelled_demo(example))
        )

    def of_run(self, run: Row) -> tuple[Tag, ...]:
        """The class of each site's first reply, which is the one that a labelled demo stands for."""
        first = {name: {**inputs, **outputs} for name, inputs, outputs in reversed(run.trace)}
        return tuple(tag for name, demo in first.items() for tag in self.of_demo(name, demo))
