"""A compile's result as pages of Markdown, for MLflow's UI."""

import textwrap
from typing import NamedTuple

from kit import tracking
from kit.errors import KitError
from kit.evaluation import markdown, wording
from kit.evaluation.comparison import Change, Comparison
from kit.evaluation.log_evaluation import SHOWN_ROWS, question_and_label, traced_output
from kit.evaluation.report import Report
from kit.models.retries import describe
from kit.models.usage import Usage
from kit.optimize.result import CompileResult, PromptText
from kit.redaction import redact

PROMPTS, CHANGED_ROWS = "predictors.md", "changed_rows.md"
PAGE_CHARACTERS = 80_000  # The UI shows a page of over 100 kB as its source.


class Summary(NamedTuple):
    outline: str  # The kit's own words only, since a run's description is read as HTML.
    details: str

    @property
    def page(self) -> str:
        return markdown.page(self.outline, self.details)


def summary(run: tracking.TrackedRun, result: CompileResult, raced: bool) -> Summary:
    before, after, comparison = result.before, result.after, result.comparison
    if not result.changed:
        title = "Unchanged" + (f": {before.score:.1%}" if before and before.complete else "")
    elif before and after and comparison:
        verdict = result.cost.parity.verdict if result.cost and result.cost.parity else comparison.verdict
        title = f"{verdict.capitalize()}: from {before.score:.1%} to {after.score:.1%}"
    else:
        title = "Not tested" if result.complete else "Unfinished"
    links = {
        "Rows gained and lost": comparison and result.changed and f"artifacts/{CHANGED_ROWS}",
        "Prompts before and after": f"artifacts/{PROMPTS}",
        "Candidates": raced and "artifacts/race.png",
        "Traces of the search": "traces",
    }
    savings = result.cost.lines() if result.cost else ()
    outline = markdown.page(
        f"## {title}",
        _scores(Before=before, After=after),
        f"**Verdict:** {result.verdict}",
        *(f"**{name.capitalize()}:** {text}" for name, text in savings if name != "frontier"),
        f"**Spent on compiling:** {result.usage}",
    )
    details = markdown.page(
        result.stopped and f"**Stopped early:** {markdown.code(result.stopped, 600)}",
        " · ".join(f"[{text}]({run.link(page)})" for text, page in links.items() if page),
        "### As printed",
        markdown.block(str(result)),
    )
    return Summary(outline, details)


def unfinished(before: Report | None, usage: Usage, error: BaseException | None) -> Summary:
    """With no `error`, the compile is still under way."""
    if error is None:
        title, cause = "No result yet", "The compile is still running, or its process was killed."
    elif isinstance(error, KeyboardInterrupt):
        title, cause = "Interrupted", "The compile was stopped before it had a result."
    else:
        title, cause = "Failed", markdown.code(error if isinstance(error, KitError) else describe(error), 1000)
    outline = markdown.page(
        f"## {title}",
        _scores(Before=before),
        "**Verdict:** none: the compile did not finish",
        f"**Spent on compiling:** {usage}" if error else None,
    )
    return Summary(outline, markdown.page(cause, "The same compile carries on, and pays only for what is not cached."))


def prompts(result: CompileResult) -> str:
    parts = ["## Prompts before and after"]
    room = max(2000, PAGE_CHARACTERS // (2 * len(result.predictors) or 1))
    for line in result.predictors:
        parts += [f"### {markdown.code(line.name)}", markdown.code(str(line).removeprefix(f"{line.name}: "), 600)]
        sides = ("Before", "After") if line.changed else ("Before and after",)
        for side, text in zip(sides, line.texts, strict=False):
            shown = _wrapped(_shortened(str(text), room))
            parts += [f"**{side}**", markdown.block(shown) if shown else "(no fixed text)"]
    return markdown.page(*parts)


def changed_rows(run: tracking.TrackedRun, comparison: Comparison) -> str:
    lost, gained, parts = list[Change](), list[Change](), []
    for change in sorted(comparison.changed, key=lambda change: -abs(change.after.score - change.before.score)):
        (lost if change.after.score < change.before.score else gained).append(change)
    for kind, changes in (("lost", lost), ("gained", gained)):
        shown = changes[: SHOWN_ROWS // 2]
        rows = [
            (
                f"{old.score:.2g} → {new.score:.2g}",
                *question_and_label(new),
                *(traced_output(run, r) for r in (old, new)),
            )
            for old, new in shown
        ]
        parts += [f"## {wording.count(len(changes), 'row')} {kind}"]
        parts += [markdown.table(("Score", "Input", "Label", "Before", "After"), rows)] * bool(rows)
        parts += [f"These {len(shown)} changed most. `kit compare` lists the rest."] * (len(shown) < len(changes))
    return markdown.page(*parts)


def registry_text(text: PromptText) -> str:
    """The registry shows a prompt as Markdown, which would run a demo's lines together."""
    instructions, demos = (_shortened(part, PAGE_CHARACTERS // 2) for part in text)
    return markdown.page(instructions or "(no fixed instructions)", demos and markdown.block(demos)).rstrip("\n")


def _shortened(text: str, most: int) -> str:
    """Masked first, since a cut could split a key."""
    text = redact(text)
    return text if len(text) <= most else f"{text[:most]}\n[{len(text) - most:,} more characters are in program.json]"


def _scores(**reports: Report | None) -> str | None:
    rows = [(f"**{name}:** {each.headline()}", wording.cost(each.per_row)) for name, each in reports.items() if each]
    return markdown.table(("Test score", "Cost a row"), rows) if rows else None


def _wrapped(text: str) -> str:
    """The UI does not wrap a block's lines."""
    return "\n".join(textwrap.fill(line, 90, subsequent_indent="    ") for line in text.splitlines())
