"""What kit tools need of a resume or a retry, under any saver. Runs with no request or effect are left alone."""

from functools import cache
from typing import Any

from langgraph.types import Interrupt

from kit.private.langgraph.answers import address_answers
from kit.private.langgraph.node_path import without_task_ids
from kit.private.langgraph.tasks import Task, resume_children_on_retry
from kit.runtime.answers import check_answer, is_request
from kit.runtime.records import records_of


@cache
def install() -> None:
    address_answers(lambda settings, pauses: any(map(is_request, pauses)), _check)
    resume_children_on_retry(_has_effects_below)


def _check(pause: Interrupt, answer: Any) -> None:
    if is_request(pause):
        check_answer(pause.value["kind"], answer)


def _has_effects_below(task: Task) -> bool:
    records = records_of(task.saver)
    namespaces = (task.namespace, without_task_ids(task.namespace))
    return bool(records and any(records.get(task.thread_id, f"nested:{namespace}") for namespace in namespaces))
