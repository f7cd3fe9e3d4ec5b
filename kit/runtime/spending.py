"""Letting a graph see what it spends, so that it can end by design and not with an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langgraph.types import Command

from kit import context
from kit.errors import KitError
from kit.models.meter import meter
from kit.private.langgraph.tasks import as_runnable, current_task
from kit.runtime.records import records_of

Amounts = dict[str, float | None]


def budget_spent(*, reserve: int = 0) -> bool:
    """Whether a `Budget` around this live run is used up, or down to `reserve` calls. Use it in an edge.

    An evaluation's budget does not count: a row that gave up for lack of it would be scored as a wrong answer.
    """
    budgets = () if context.current().row else context.current().budgets
    remaining = [item for budget in budgets for item in budget.remaining().items()]
    return any(left is not None and left <= (reserve if name == "calls" else 0) for name, left in remaining)


def _add(old: Amounts, new: Amounts) -> Amounts:
    sums = {name: (old.get(name, 0), amount) for name, amount in new.items()}
    return {name: None if before is None or more is None else before + more for name, (before, more) in sums.items()}


Spent = Annotated[dict, _add]
"""The type of the state key `spent`: a thread's `calls`, `tokens` and `dollars`, None where unknown."""


def metered(node: Any) -> Runnable[Any, Any]:
    """The same node, which also adds its model calls to `spent`. Cached replies count, so a rerun routes alike."""
    inner = as_runnable(node)

    def run(state: Any, config: RunnableConfig) -> Any:
        with _tally() as spent:
            update = inner.invoke(state, config)
        return _with_spending(update, spent)

    async def arun(state: Any, config: RunnableConfig) -> Any:
        with _tally() as spent:
            update = await inner.ainvoke(state, config)
        return _with_spending(update, spent)

    return RunnableLambda(run, arun, name=inner.name)


def over(spent: Amounts, **caps: float) -> bool:
    """Whether `spent` has reached any of the caps on `calls`, `tokens` or `dollars`."""
    if unknown := caps.keys() - {"calls", "tokens", "dollars"}:
        raise KitError(f"A cap is on calls, tokens or dollars, not on {min(unknown)}.")
    for name, cap in caps.items():
        if (amount := spent.get(name, 0)) is None:
            raise KitError(f"A cap on {name} cannot be kept, because a model did not report them. Cap calls instead.")
        if amount >= cap:
            return True
    return False


@contextmanager
def _tally() -> Iterator[Amounts]:
    """What the block spends, together with the node's earlier attempts, which ended in an error or a pause."""
    task, spent = current_task(), Amounts()
    records = records_of(task.saver) if task else None
    key = f"step:spent:{task.namespace}" if task else ""
    earlier = task and (records.get(task.thread_id, key) if records else task.scratch.get(key))
    with meter() as used:
        try:
            try:
                yield spent
            finally:
                total = used.usage.total
                spent |= _add(earlier or {}, {"calls": total.calls, "tokens": total.tokens, "dollars": total.dollars})
        except BaseException:
            if task and spent["calls"]:
                task.scratch[key] = spent
                if records and (held := records.claim(task.thread_id, key, spent)):
                    records.swap(task.thread_id, key, held, spent)
            raise


def _with_spending(update: Any, spent: Amounts) -> Any:
    if isinstance(update, Command):
        return replace(update, update=_with_spending(update.update, spent))
    return dict(update or {}, spent=spent)
