"""Racing a graph's options together with its prompts.

All the graphs that a function builds share one program: a call site has one name, one pool of demos and one record of
scores, whichever graph reaches it. So a candidate is a value for each option beside a prompt for each call site, and it
is raced by the usual rules.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import dspy

from kit.bridge.graph_builder import CannotBuild, Options, in_words
from kit.bridge.program import Program
from kit.evaluation.rows import Row
from kit.optimize.race.bootstrapping import Bootstrapper
from kit.optimize.race.candidates import Candidate, describe
from kit.optimize.race.coverage import Demo
from kit.optimize.race.proposals import Proposer
from kit.optimize.race.score_model import ScoreModel
from kit.optimize.race.selection import Selection

ROWS_A_VALUE = 0.25  # Each value beside the starting ones adds this share to the allowance.
DRAWN_A_ROUND = 3  # Combinations of values, since some help only together.
DRAWS_A_VALUE = 20


def each_value_alone(program: Any) -> list[Options]:
    """The program's options with one changed, for every other value in its space."""
    space = program.space if isinstance(program, Program) else {}
    return [program.graph_options | {name: value} for name, values in space.items() for value in values[1:]]


def allowance_factor(program: Any) -> float:
    return 1 + ROWS_A_VALUE * len(each_value_alone(program))


def best_teacher(teacher: Any, pool: Any, runner: Any, teacher_lm: dspy.BaseLM | None) -> Any:
    """Bootstrap one batch on each graph, so that a step which only some have gets demos. Returns the best graph."""
    means = []
    graphs = [teacher.built_with(options) for options in [teacher.graph_options, *each_value_alone(teacher)]]
    for graph in graphs:
        runs = Bootstrapper(pool, runner, graph, teacher_lm).run_batch()
        means.append((fmean([run.score for run in runs] or [0]), len(_reached(runs))))
    return graphs[means.index(max(means))]


class OptionProposer:
    """Gives a `Proposer`'s candidates their options, and adds those that differ from the leader in options alone."""

    def __init__(self, prompts: Proposer, student: Program, rng: random.Random, notes: list[str]) -> None:
        self._prompts, self._student, self._rng, self._notes = prompts, student, rng, notes
        self._refused: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._prompts, name)

    def first_candidates(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """Every value is tried with the first demos, alone and then with others, before any other prompts are."""
        student, entrants = self._student, self._prompts.first_candidates(candidates)
        yield replace(next(entrants), options=student.graph_options)
        first = next(entrants)
        alone = self._under(first, [student.graph_options, *each_value_alone(student)])
        yield from alone
        yield from self._combinations(first, alone, candidates[0])
        for entrant in entrants:
            leader = max(candidates, key=ScoreModel(candidates).estimate)
            yield from self._under(entrant, [leader.options])

    def variations(self, ranked: Sequence[Candidate], model: ScoreModel, missed: Sequence[Demo]) -> list[Candidate]:
        leader, space = ranked[0], self._student.space
        reached = _reached(leader.rows)
        prompts = [
            candidate
            for candidate in self._prompts.variations(ranked, model, missed)
            if any(candidate.prompts[name] != leader.prompts[name] for name in reached & leader.prompts.keys())
        ]
        neighbours = [leader.options | {name: value} for name, values in space.items() for value in values]
        reworded = [each for candidate in prompts for each in self._under(candidate, [leader.options])]
        return reworded + self._under(_renamed(leader), neighbours + self._drawn(DRAWN_A_ROUND))

    def missing_demos(self, candidate: Candidate) -> list[str]:
        """A step that its graph never takes needs none."""
        return [name for name in self._prompts.missing_demos(candidate) if name in _reached(candidate.rows)]

    def with_demos(self, candidate: Candidate, name: str, ranked: Sequence[Candidate]) -> Candidate:
        return self._under(self._prompts.with_demos(candidate, name, ranked), [candidate.options])[0]

    def without_shortcut(self, candidate: Candidate, name: str) -> Candidate:
        return self._under(self._prompts.without_shortcut(candidate, name), [candidate.options])[0]

    def with_earlier_values(self, candidate: Candidate, name: str) -> list[Candidate]:
        values = self._student.space[name]
        earlier = values[: list(map(repr, values)).index(repr(candidate.options[name]))]
        return self._under(_renamed(candidate), [{name: value} for value in earlier], candidate.options)

    def note_untried(self, candidates: Sequence[Candidate]) -> None:
        tried = {in_words({name: value}) for candidate in candidates for name, value in candidate.options.items()}
        listed = (in_words({name: value}) for name, values in self._student.space.items() for value in values)
        if untried := [each for each in listed if each not in tried]:
            self._notes.append(f"The race ended before it tried {', '.join(untried)}.")

    def _combinations(self, first: Candidate, alone: Sequence[Candidate], uncompiled: Candidate) -> Iterator[Candidate]:
        """The values that helped alone, the last of each option, then random ones. As many as there are values."""
        start, others = alone[0] if alone[0].rows else uncompiled, alone[1:]
        helped: Options = {}
        for each in sorted(others, key=lambda each: each.lead_over(start)):
            if each.lead_over(start) > 0:
                helped |= {name: value for name, value in each.options.items() if value != start.options[name]}
        lasts = {name: values[-1] for name, values in self._student.space.items()}
        seen = {each.key for each in alone}
        for options in [helped, lasts, *self._drawn(DRAWS_A_VALUE * len(others))]:
            for candidate in self._under(first, [options]) if len(seen) < len(alone) + len(others) else []:
                if candidate.key not in seen:
                    seen.add(candidate.key)
                    yield candidate

    def _drawn(self, count: int) -> list[Options]:
        return [{name: self._rng.choice(each) for name, each in self._student.space.items()} for _ in range(count)]

    def _under(self, base: Candidate, changes: Sequence[Options], start: Options | None = None) -> list[Candidate]:
        """New candidates with these prompts, for those of the options that build a graph."""
        given, made = self._student.graph_options, []
        for options in filter(self._builds, ((start or given) | change for change in changes)):
            changed = in_words({name: value for name, value in options.items() if repr(value) != repr(given[name])})
            made.append(Candidate("; ".join(filter(None, [changed, base.name])), base.prompts, options=options))
        return made

    def _builds(self, options: Options) -> bool:
        if repr(options) not in self._refused:
            try:
                return bool(self._student.built_with(options))
            except CannotBuild as error:
                if not self._refused:
                    self._notes.append(f"Options that build no graph together were left out. The first: {error}")
                self._refused.add(repr(options))
        return False


class OptionSelection(Selection):
    """A tie goes to the value in use, and then to the one listed first, so that no step is added for nothing."""

    _proposer: Any  # An OptionProposer.

    def run(self) -> Candidate:
        winner = self._simplest(super().run(), lambda twin, leader: self._holds(twin, leader, self._allowance.overrun))
        self._proposer.note_untried(self.candidates)
        return winner

    def best_so_far(self) -> Candidate:
        def has_held(twin: Candidate, leader: Candidate) -> bool:
            return len(twin.rows) >= len(leader.rows) and leader.lead_over(twin) <= 0

        return self._simplest(super().best_so_far(), has_held)

    def _simplest(self, winner: Candidate, holds: Callable[[Candidate, Candidate], bool]) -> Candidate:
        for name in self._student.space:
            twins = map(self._known, self._proposer.with_earlier_values(winner, name))
            winner = next((twin for twin in twins if holds(twin, winner)), winner)
        return winner


def _renamed(candidate: Candidate) -> Candidate:
    return Candidate(describe(candidate.prompts), candidate.prompts)


def _reached(rows: Sequence[Row]) -> set[str]:
    return {name for row in rows for name, _, _ in row.trace}
