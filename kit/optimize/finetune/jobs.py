"""Running one training job through DSPy's interface, on the local model or at a provider."""

import json
import os
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from threading import Thread
from typing import Any

import dspy
from dspy.clients.openai import OpenAIProvider
from dspy.clients.utils_finetune import TrainDataFormat, TrainingStatus

from kit import context, progress
from kit.errors import Halt, KitError
from kit.models import cache
from kit.models.budget import BudgetExceeded
from kit.models.local.finetuning import Chat, LocalProvider
from kit.models.local.shortening import undated
from kit.models.retries import describe, halt_if_stopped
from kit.private.dspy.calls import Prepared
from kit.private.dspy.providers import engine_of
from kit.values import digest

_OPENAI_URL = "https://api.openai.com/v1"
_POLL_SECONDS = 0.2


def can_train(lm: dspy.BaseLM) -> bool:
    provider = getattr(lm, "provider", None)
    is_named_like_openais = isinstance(provider, OpenAIProvider) and not isinstance(engine_of(lm), str)
    return bool(provider and provider.finetunable and not is_named_like_openais)


def check(lm: dspy.BaseLM, train_kwargs: dict[str, Any]) -> None:
    """Refuse now what would fail, or go to the wrong server, once the chats are paid for."""
    if isinstance(lm.provider, LocalProvider):
        lm.provider.check(train_kwargs)
    elif isinstance(lm.provider, OpenAIProvider):
        target = (os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL).rstrip("/")
        if (server := (Prepared.of(lm, ".").server() or target).rstrip("/")) != target:
            mend = "If its server has OpenAI's fine-tuning API, set OPENAI_BASE_URL to it. Or train a local model."
            raise KitError(f"{lm.model} is at {server}, but DSPy would upload the training data to {target}. {mend}")
        if not (key := os.environ.get("OPENAI_API_KEY")) or lm.kwargs.get("api_key", key) != key:
            raise KitError(f"DSPy trains {lm.model} with the key in OPENAI_API_KEY. Set that to the model's key.")


def train(lm: dspy.BaseLM, chats: list[Chat], train_kwargs: dict[str, Any]) -> dspy.BaseLM:
    try:
        if not isinstance(lm.provider, LocalProvider):
            return _at_provider(lm, chats, train_kwargs)
        job = lm.finetune(chats, TrainDataFormat.CHAT, train_kwargs)
        try:
            return _result(job)
        finally:
            job.cancel()  # One that is still running saves its step and ends.
            job.thread.join()
    except KitError:
        raise
    except Exception as error:
        raise KitError(f"Training {lm.model} failed with {describe(error)}") from error


def _at_provider(lm: dspy.BaseLM, chats: list[Chat], train_kwargs: dict[str, Any]) -> dspy.BaseLM:
    """The job and its model are cached like a reply, so that a rerun does not pay for them again."""
    chats = [{name: chat[name] for name in ("messages", "tools") if name in chat} for chat in chats]
    server = Prepared.of(lm, ".").server() if isinstance(engine_of(lm), str) else None
    key = {"format": "kit-training-job", "job": digest([lm.model, server, train_kwargs, sorted(map(_undated, chats))])}
    record = cache.get(key) or {}

    def note_id(job: Any) -> None:
        if (found := getattr(job, "provider_job_id", None)) and found != record.get("id"):
            record["id"] = found
            cache.put(key, record)

    if not (name := record.get("model") or _carried_on(lm, record.get("id"))):
        progress.say(f"Training {lm.model} at its provider, on {len(chats)} chats. No budget counts what that costs.")
        started = _in_background(lambda: lm.finetune(chats, TrainDataFormat.CHAT, train_kwargs))
        name = _result(started.result(), note_id).model
    if isinstance(lm.provider, OpenAIProvider) and "/" not in name:
        name = f"openai/{name}"
    cache.put(key, {"model": name})
    trained = lm.copy(model=name)
    trained.trained_from = getattr(lm, "trained_from", None) or lm.model
    return trained


def _undated(chat: Chat) -> str:
    """A job takes hours, and may well be picked up on another day."""
    return digest(list(map(undated, json.dumps(chat).split("\\n"))))


def _carried_on(lm: dspy.BaseLM, job_id: str | None) -> str | None:
    """The model of a job that an earlier process started, unless that failed."""
    if not (job_id and isinstance(lm.provider, OpenAIProvider)):
        return None
    job = lm.provider.TrainingJob()
    job.provider_job_id = job_id
    progress.say(f"Waiting for the training job {job_id}, which an earlier run started.")
    if not lm.provider.is_terminal_training_status(job.status()):
        _result(_in_background(lambda: lm.provider.wait_for_job(job)))
    return lm.provider.get_trained_model(job) if job.status() == TrainingStatus.succeeded else None


def _in_background(work: Callable[[], Any]) -> futures.Future[Any]:
    """On a daemon thread, as are those that it starts, so that a job elsewhere does not hold up the exit."""
    future: futures.Future[Any] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def _result(job: futures.Future[Any], watch: Callable[[Any], object] = bool) -> Any:
    while not job.done():
        with suppress(TimeoutError):
            job.exception(_POLL_SECONDS)
        watch(job)
        halt_if_stopped()
        if any(budget.remaining()["seconds"] == 0 for budget in context.current().budgets):
            raise Halt(BudgetExceeded("The budget's seconds ran out during training. Run it again to carry on."))
    if isinstance(result := job.result(), Exception):
        raise result
    return result
