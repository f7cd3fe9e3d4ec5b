"""Which call site is to blame when a candidate falls behind.

Each of its changes runs alone, and only on the rows where the candidate differed from the uncompiled program. On the
other rows the change is taken to be harmless. So a few runs say what would otherwise take a pass for each call site.
"""

from collections.abc import Callable, Sequence

from kit.optimize.race.candidates import Candidate, Prompt

MOST_ROWS = 5  # That a change runs at a time.


class Blame:
    def __init__(self, uncompiled: Candidate, run: Callable[[Candidate, Sequence[int]], list[float]]) -> None:
        """`run` scores a candidate on the validation rows at some positions."""
        self._uncompiled, self._run = uncompiled, run
        self._alone: dict[tuple[str, Prompt], Candidate] = {}  # The uncompiled program with one change.

    def examine(self, candidate: Candidate) -> None:
        gaps, changes = candidate.gaps_to(self._uncompiled), self._changes(candidate)
        for change in changes:
            if len(changes) == 1:
                single = self._single(*change)
                single.scores = candidate.scores[: len(gaps)] + single.scores[len(gaps) :]
            else:
                self._extend(change, gaps, MOST_ROWS if sum(gaps) < 0 else 0)

    def is_mended(self, name: str, prompt: Prompt) -> bool:
        """Whether a longer prompt wins back at least half of what its model loses here without one."""
        plain = self._alone.get((name, Prompt(model=prompt.model)))
        if plain is None or (loss := plain.lead_over(self._uncompiled)) >= 0:
            return False
        if (name, prompt) not in self._alone or len(self._alone[name, prompt].scores) < len(plain.scores):
            self._extend((name, prompt), plain.gaps_to(self._uncompiled), MOST_ROWS)
        return self._alone[name, prompt].lead_over(plain) >= -loss / 2

    def checked(self) -> list[Candidate]:
        return [single for single in self._alone.values() if single.scores]

    def rows_known(self, candidate: Candidate) -> int:
        """On how many rows every one of its changes is known."""
        singles = map(self._alone.get, self._changes(candidate))
        return min((len(single.scores) if single else 0 for single in singles), default=0)

    def expected_gaps(self, candidate: Candidate) -> list[float]:
        """To the uncompiled program, as far as any of the changes is known. Two that lose one row lose it once."""
        known = [single.gaps_to(self._uncompiled) for c in self._changes(candidate) if (single := self._alone.get(c))]
        rows = ([gaps[at] for gaps in known if at < len(gaps)] for at in range(max(map(len, known), default=0)))
        return [min(0, *gaps) + max(0, *gaps) for gaps in rows]

    def _changes(self, candidate: Candidate) -> list[tuple[str, Prompt]]:
        return [change for change in candidate.prompts.items() if change[1] != Prompt()]

    def _single(self, name: str, prompt: Prompt) -> Candidate:
        single = Candidate(f"{name.partition(':')[0]} alone: {prompt}", {**self._uncompiled.prompts, name: prompt})
        return self._alone.setdefault((name, prompt), single)

    def _extend(self, change: tuple[str, Prompt], gaps: Sequence[float], most: int) -> None:
        single = self._single(*change)
        differing = [at for at in range(len(single.scores), len(gaps)) if gaps[at]]
        end = differing[most] if len(differing) > most else len(gaps)
        ran = dict(zip(differing, self._run(single, differing[:most]) if differing[:most] else [], strict=False))
        single.scores += [ran.get(at, self._uncompiled.scores[at]) for at in range(len(single.scores), end)]
