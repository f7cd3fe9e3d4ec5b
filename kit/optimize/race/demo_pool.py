"""The one pool of demos that every candidate draws on: labelled rows, and the steps of runs that passed."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import dspy

from kit.evaluation.rows import Row
from kit.optimize.labels import label_fields, tags_of
from kit.optimize.race.coverage import Coverage, Demo, shortlist
from kit.optimize.race.site_labels import SiteLabels
from kit.values import plain

SHORTLIST = 400  # Rows that are considered as demos, however many there are.
LEAST_PASS = 0.5
NEAR_THE_BEST = 0.8
ENOUGH_AT_THE_BEST = 4
PLAIN_RUNS = 1.5
PLAIN_LABELLED = 13

Step = tuple[dict[str, Any], dict[str, Any]]


def lowest_score(run: Row) -> float:
    """A good mean of several scores is not enough: the step behind a failed part would become a demo too."""
    return min(run.score, run.weakest)


class DemoPool:
    def __init__(
        self, student: dspy.Module, train: Sequence[dspy.Example], threshold: float | None, rng: random.Random
    ) -> None:
        self.signatures = {name: predictor.signature for name, predictor in student.named_predictors()}
        self.has_own_demos = {name for name, predictor in student.named_predictors() if predictor.demos}
        self.site_labels = SiteLabels(student)
        self.coverage = Coverage(train, list(self.signatures.values()), self.site_labels.of_row)
        self.rows = shortlist(rng.sample(self.coverage.rows, len(train)), SHORTLIST)
        self.runs: list[tuple[Demo, Row]] = []
        self.passes: list[tuple[Demo, Row]] = []
        self.worked: dict[str, list[Demo]] = {name: [] for name in self.signatures}
        self._unused: dict[str, set[str]] = {}
        self.labelled = {name: self._from_labels(name, {}) for name in self.signatures}
        self._columns: dict[str, dict[str, str]] = {}
        self._threshold = threshold

    def add(self, runs: Sequence[tuple[Demo, Row]]) -> None:
        self.runs += runs
        self._unused = {name: self._never_filled(name) for name in self.site_labels.sites}
        self.passes = self._passing()
        self.worked = {name: self._from_passes(name) for name in self.signatures}

    def fit_labelled_demos(self) -> None:
        """Use what the runs showed: which columns a predictor knows by other names, and which rows come its way."""
        for name, signature in self.signatures.items():
            if not self.labels_suffice(name) and (columns := self._columns_for(name, signature)):
                self._columns[name], self.labelled[name] = columns, self._from_labels(name, columns)
            self.labelled[name] = self._on_branch(name, self.labelled[name])

    def all_labelled(self, name: str) -> list[Demo]:
        """From every training row, where `labelled` is from the shortlist."""
        return self._on_branch(name, self._from_labels(name, self._columns.get(name, {}), self.coverage.rows))

    def labels_suffice(self, name: str) -> bool:
        """Whether the labelled rows hold every field of this predictor."""
        return any(self.is_complete(name, demo) for demo in self.labelled[name])

    def is_complete(self, name: str, demo: Demo) -> bool:
        unused = self._unused.get(name, ())
        return demo.worked or all(field in demo.example or field in unused for field in self.signatures[name].fields)

    def label_count(self, name: str) -> int:
        """How many demos it takes to show each value of this predictor's outputs."""
        signature = self.signatures[name]
        demos = self.labelled[name] if self.labels_suffice(name) else self.worked[name]
        if classes := {tag for demo in demos for tag in self.site_labels.of_demo(name, dict(demo.example.items()))}:
            return len(classes)
        outputs = [{key: demo.example[key] for key in signature.output_fields if key in demo.example} for demo in demos]
        fields = label_fields(outputs, [signature])
        return max((len({str(output.get(field)) for output in outputs}) for field in fields), default=0)

    def plain_size(self, name: str) -> float:
        """Characters of demos in an ordinary few-shot prompt: what a run or two gives, and labelled rows."""
        worked = {demo.row: demo.size for demo in self.worked[name]}
        labelled = [demo.size for demo in self._from_labels(name, {})]
        from_labels = min(PLAIN_LABELLED, len(labelled)) * fmean(labelled or [0])
        return PLAIN_RUNS * sum(worked.values()) / max(len(self.passes), 1) + from_labels

    def _never_filled(self, name: str) -> set[str]:
        """Inputs that no run gave a value, such as the earlier steps of an agent that ends with its first call."""
        calls = [inputs for _, run in self.runs for called, inputs, _ in run.trace if called == name]
        return {field for field in self.signatures[name].input_fields if calls and not any(c.get(field) for c in calls)}

    def _passing(self) -> list[tuple[Demo, Row]]:
        finished = [(row, run) for row, run in self.runs if run.status == "ok"]
        if self._threshold is not None:
            return [(row, run) for row, run in finished if lowest_score(run) >= self._threshold]
        best = max((lowest_score(run) for _, run in finished), default=0.0)
        plenty = sum(lowest_score(run) == best for _, run in finished) >= ENOUGH_AT_THE_BEST
        bar = best if plenty else NEAR_THE_BEST * best
        return [(row, run) for row, run in finished if lowest_score(run) >= bar and lowest_score(run) > LEAST_PASS]

    def _from_labels(self, name: str, columns: dict[str, str], rows: Sequence[Demo] = ()) -> list[Demo]:
        if (site := self.site_labels.sites.get(name)) is not None:
            made = ((row, site.labelled_demo(row.example)) for row in rows or self.rows)
            return [replace(row, example=dspy.Example(demo)) for row, demo in made if demo is not None]
        signature = self.signatures[name]
        demos = []
        for row in rows or self.rows:
            given, labels = row.example, row.example.labels()
            inputs = {f: given[key] for f in signature.input_fields if given.get(key := columns.get(f, f)) is not None}
            outputs = {
                f: given[key] for f in signature.output_fields if labels.get(key := columns.get(f, f)) is not None
            }
            if inputs and outputs:
                demos.append(replace(row, example=dspy.Example({**inputs, **outputs})))
        return [demo for demo in demos if self.is_complete(name, demo)] or demos

    def _on_branch(self, name: str, demos: list[Demo]) -> list[Demo]:
        """The labelled demos of rows that reached this predictor, or whose label only ever led here."""
        came = [row for row, run in self.passes if any(called == name for called, _, _ in run.trace)]
        went_elsewhere = [row for row, _ in self.passes if row not in came]
        if not went_elsewhere:
            return demos
        signs = {tag for row in came for tag in row.tags} - {tag for row in went_elsewhere for tag in row.tags}
        rows = {row.row for row in came}
        return [demo for demo in demos if demo.row in rows or signs.intersection(demo.tags)] or demos

    def _from_passes(self, name: str) -> list[Demo]:
        passes = [(row, run) for row, run in self.passes if name not in run.shortcuts]  # No model made those steps.
        steps = [(row, run, step) for row, run in passes for step in self._sound_steps(name, row, run)]
        fields = label_fields([outputs for _, _, (_, outputs) in steps], [self.signatures[name]])
        demos = []
        for row, run, (inputs, outputs) in steps:
            branch = ("", " ".join(sorted({called for called, _, _ in run.trace})))
            labels = self.site_labels.of_demo(name, {**inputs, **outputs}) or tags_of(outputs, fields)
            tags = tuple(dict.fromkeys((*row.tags, *labels, branch)))
            demos.append(Demo(dspy.Example({"augmented": True, **inputs, **outputs}), row.row, tags, row.terms, True))
        return demos

    def _sound_steps(self, name: str, row: Demo, run: Row) -> list[Step]:
        """A predictor's calls in a passing run, less the ones that the labels show to be wrong turns."""
        labels = row.example.labels()

        def agrees(outputs: dict[str, Any]) -> bool:
            return all(str(value) == str(labels[key]) for key, value in outputs.items() if key in labels)

        def gives_another_label(outputs: dict[str, Any]) -> bool:
            return any(tag in self.coverage.labels and tag not in row.tags for tag in tags_of(outputs, dict(row.tags)))

        # Sorted, because parallel branches finish in any order.
        calls = {
            json.dumps(plain([inputs, outputs])): (inputs, outputs)
            for called, inputs, outputs in run.trace
            if called == name
        }
        steps = [calls[key] for key in sorted(calls)]
        return [step for step in steps if agrees(step[1])] or [s for s in steps if not gives_another_label(s[1])]

    def _columns_for(self, name: str, signature: Any) -> dict[str, str]:
        """For each field, the column that it equalled in every passing run. One value alone could be chance."""
        pairs = [(demo.example, self.coverage.rows[demo.row].example) for demo in self.worked[name]]
        columns = {}
        for field in signature.fields:
            if len({str(step.get(field)) for step, _ in pairs}) > 1:
                matches = Counter(key for step, row in pairs for key in row if str(row[key]) == str(step.get(field)))
                if matches and max(matches.values()) == len(pairs):
                    columns[field] = matches.most_common(1)[0][0]
        return columns
