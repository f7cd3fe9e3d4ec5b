"""What a race may spend, in rows.

Charges come from traces and prompt lengths, never from the cache or from reported usage. A resumed race, whose calls
are all replayed, therefore makes the same choices as the first.
"""

from collections.abc import Sequence
from dataclasses import replace

import dspy

from kit.evaluation.rows import Row
from kit.optimize.race.candidates import Candidate, Prompt
from kit.optimize.race.coverage import size_of
from kit.optimize.race.demo_pool import DemoPool
from kit.values import digest

BARE_PROMPT = 500  # Characters of a prompt besides its instructions, demos and inputs.
OVERRUN = 0.3  # For a check that is still open when the allowance is spent.
UNCACHED = 4  # Nearest demos differ in each call, so no prefix cache holds them.
SHORTCUT_CHARGE = 0.05  # For a row in which a shortcut answered every call.
LEAST_CHARGE = 0.5  # For a row whose calls were all made before, in case the model's cache is off.


class Allowance:
    """Calls and prompt length are counted apart, and the first to run out ends the race."""

    def __init__(self, rows: int, student: dspy.Module, pool: DemoPool, *, strict: bool) -> None:
        self.rows, self.overrun = rows, 0 if strict else OVERRUN * rows
        self._own = {
            name: (len(predictor.signature.instructions), sum(map(size_of, predictor.demos)))
            for name, predictor in student.named_predictors()
        }
        self._plain = {name: BARE_PROMPT + own[0] + own[1] + pool.plain_size(name) for name, own in self._own.items()}
        self._made: set[tuple[str, Prompt, str]] = set()
        self._by_calls = self._by_length = float(len(pool.runs))

    @property
    def left(self) -> float:
        return self.rows - max(self._by_calls, self._by_length)

    def charge(self, candidate: Candidate, rows: Sequence[Row]) -> None:
        for row in rows:
            calls = {
                (name, replace(candidate.prompts[name], shortcut=None), digest(inputs)): size_of(inputs)
                for name, inputs, _ in row.trace
                if name in self._own
            } or {(name, prompt, digest(row.example)): 0 for name, prompt in candidate.prompts.items()}
            asked = [call for call in calls if call[0] not in row.shortcuts]
            fresh = [call for call in asked if call not in self._made]
            self._made.update(fresh)
            length = sum(self._size(call[0], call[1]) + calls[call] for call in fresh)
            plain_length = sum(round(self._plain[name]) + inputs for (name, _, _), inputs in calls.items())
            self._by_calls += max(len(fresh) / len(calls), LEAST_CHARGE if asked else SHORTCUT_CHARGE)
            self._by_length += length / plain_length

    def size(self, candidate: Candidate) -> int:
        """Characters in a candidate's prompts."""
        return sum(self._size(name, prompt) for name, prompt in candidate.prompts.items())

    def _size(self, name: str, prompt: Prompt) -> int:
        instructions, demos = self._own[name]
        kept = 0 if prompt.drops_own_demos else demos
        nearest = round(UNCACHED * prompt.nearest * prompt.pooled.demo_size) if prompt.pooled else 0
        return BARE_PROMPT + (len(prompt.instructions) or instructions) + prompt.demos_size + kept + nearest
