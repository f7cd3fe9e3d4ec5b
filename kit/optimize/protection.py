"""Keeping a search from buying its average with one group's score. It checks the winner of any optimizer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

import dspy

from kit.errors import KitError
from kit.evaluation.comparison import ROUNDING
from kit.evaluation.groups import Group, Names, group_columns, members, protected_groups
from kit.evaluation.program import GraphProgram
from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner
from kit.optimize.race.evidence import shows_gain
from kit.optimize.splits import Splits
from kit.values import digest

LARGE_LOSS = 0.2  # On a group that is not protected, a smaller loss is left for the test to name.
FEW_MISSES = 4  # A group that is not protected has little to lose if so many rows were all missed uncompiled.
FULL_CHECKS = 2  # Without a protected group, so many other programs may run every validation row.


@dataclass(frozen=True)
class Grouping:
    columns: Sequence[str] = ()
    protected: Sequence[Group] = ()

    @classmethod
    def of(cls, splits: Splits, group_by: Names, protect: Names) -> Grouping:
        rows = [row for split in splits for row in split]
        columns = group_columns(rows, group_by)
        protected = protected_groups(rows, columns, protect)
        columns = list(dict.fromkeys([*columns, *(group.column for group in protected)]))
        if splits.test:
            group_columns(splits.test, columns)
        in_val = members(splits.val, columns) if protected else {}
        if absent := [group for group in protected if group not in in_val]:
            raise KitError(
                f"No validation row is in the group {absent[0]}, so it cannot be protected. Add some to val."
            )
        return cls(columns, protected)


@dataclass(eq=False)
class Scored:
    """A program, and its scores on the validation rows that it has run."""

    program: GraphProgram
    scores: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, program: GraphProgram, rows: Iterable[Row]) -> Scored:
        return cls(program, {row.key: row.score for row in rows})


class GroupGuard:
    """Swaps a winner that is worse on a group for a program that is not.

    For a protected group any loss counts, and the uncompiled program is the last resort. For the others only a large
    loss counts, and the winner gives way only to a program that is about as good overall.
    """

    def __init__(self, uncompiled: Scored, rows: Sequence[dspy.Example], grouping: Grouping, runner: Runner) -> None:
        self._uncompiled, self._protected, self._runner = uncompiled, grouping.protected, runner
        self._rows = {digest(dict(row.items())): row for row in rows}
        keys = list(self._rows)
        groups = members(self._rows.values(), grouping.columns)
        self._groups = {group: [keys[at] for at in positions] for group, positions in groups.items()}
        self.notes: list[str] = []

    def choose(
        self, winner: Scored, others: Iterable[Scored], is_useful: Callable[[Scored], bool] | None = None
    ) -> Scored:
        """`others` are the runners-up, best first. `is_useful` says if one is worth having; by default, if it gains."""
        hurt = self._hurt(winner, self._groups)
        if not hurt:
            return winner
        losses = self._describe(winner, hurt)
        must_change = [group for group in hurt if group in self._protected]
        checks = 0
        for other in chain(others, self._partly_uncompiled(winner)):
            if self._hurt(other, must_change or hurt) or self._hurt(other, self._protected):
                continue
            if not must_change and (checks := checks + 1) > FULL_CHECKS:
                break
            is_level = must_change or not (self._hurt(other, self._groups) or shows_gain(self.gaps(winner, other)))
            if is_level and (is_useful or self._gains)(other):
                self.notes.append(f"The search's first choice was worse on {losses}, so another took its place.")
                return other
        if must_change:
            self.notes.append(f"Nothing was changed: the best program was worse on {losses}, and no other would do.")
            return self._uncompiled
        mend = f"To forbid that, pass `protect={str(hurt[0])!r}` or --protect."
        self.notes.append(f"The program is worse on {losses}. {mend}")
        return winner

    def gaps(self, one: Scored, other: Scored | None = None) -> list[float]:
        """On every validation row, against the uncompiled program by default."""
        mine, theirs = (self._scores(each, list(self._rows)) for each in (one, other or self._uncompiled))
        return [a - b for a, b in zip(mine, theirs, strict=True)]

    def _gains(self, candidate: Scored) -> bool:
        return shows_gain(self.gaps(candidate))

    def _hurt(self, candidate: Scored, groups: Iterable[Group]) -> list[Group]:
        hurt = [group for group in groups if group in self._protected or not self._was_missed(group)]
        # A score that is not known is taken at its worst, so that only the groups still in doubt cost any runs.
        # A loss needs a row that one passes and the other misses, so the side that rules out more rows goes first.
        uncompiled = self._uncompiled
        is_weak = fmean(uncompiled.scores.values() or [1]) < 1 - fmean(candidate.scores.values() or [1])
        first, second = (uncompiled, candidate) if is_weak else (candidate, uncompiled)
        for subject, only_doubtful in ((first, False), (second, True), (second, False)):
            hurt = [group for group in hurt if self._could_be_hurt(candidate, group)]
            keys = [key for group in hurt for key in self._groups[group]]
            self._scores(subject, [key for key in keys if not only_doubtful or self._worst_loss(candidate, key) > 0])
        return [group for group in hurt if self._could_be_hurt(candidate, group)]

    def _was_missed(self, group: Group) -> bool:
        known = [self._uncompiled.scores[key] for key in self._groups[group] if key in self._uncompiled.scores]
        return len(known) >= FEW_MISSES and not any(known)

    def _worst_loss(self, candidate: Scored, key: str) -> float:
        return self._uncompiled.scores.get(key, 1.0) - candidate.scores.get(key, 0.0)

    def _could_be_hurt(self, candidate: Scored, group: Group) -> bool:
        loss = fmean(self._worst_loss(candidate, key) for key in self._groups[group])
        return loss > (ROUNDING if group in self._protected else LARGE_LOSS - ROUNDING)

    def _scores(self, subject: Scored, keys: Sequence[str]) -> list[float]:
        if new := [key for key in dict.fromkeys(keys) if key not in subject.scores]:
            rows = self._runner.run(subject.program, [self._rows[key] for key in new], label="checking groups")
            subject.scores.update(zip(new, (row.score for row in rows), strict=True))
        return [subject.scores[key] for key in keys]

    def _partly_uncompiled(self, winner: Scored) -> Iterator[Scored]:
        """The winner with one call site as it was: often a single step, such as a router, does the harm."""
        uncompiled = self._uncompiled.program
        was, now = uncompiled.binding().tunings, winner.program.binding().tunings
        changed = [name for name in was if was[name] != now[name]]
        for name in changed if len(changed) > 1 else ():
            program = winner.program.deepcopy()
            program.stand_ins[name] = uncompiled.deepcopy().stand_ins[name]
            yield Scored(program)

    def _describe(self, candidate: Scored, groups: Sequence[Group]) -> str:
        def loss(group: Group) -> str:
            keys = self._groups[group]
            was, now = (fmean(each.scores[key] for key in keys) for each in (self._uncompiled, candidate))
            return f"{group} (from {was:.0%} to {now:.0%} on {len(keys)} validation row{'s' * (len(keys) != 1)})"

        return ", ".join(map(loss, groups))
