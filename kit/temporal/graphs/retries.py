"""Which of a node's errors are worth another attempt."""

from collections.abc import Sequence
from datetime import timedelta

from langgraph.errors import NodeTimeoutError
from langgraph.types import RetryPolicy
from temporalio import common
from temporalio.exceptions import ApplicationError

from kit.models.failures import classify
from kit.runtime.tools.failures import failure_from
from kit.temporal.payloads import Raised

LOST_WORKERS = 3  # Temporal counts a lost worker as an attempt, and a node with no retries should still survive one.


def may_pass(error: Exception) -> bool:
    """An outage, a lost connection, a timeout or a busy server; not a bad argument."""
    return classify(error) == "outage" or isinstance(error, NodeTimeoutError) or failure_from(error)["retryable"]


DEFAULT = RetryPolicy(initial_interval=1, max_attempts=4, retry_on=may_pass)


class Retries:
    """A node's LangGraph retry policies, carried out by Temporal. A bad key or model is never retried."""

    def __init__(self, policies: RetryPolicy | Sequence[RetryPolicy] | None) -> None:
        self._policies = [policies] if isinstance(policies, RetryPolicy) else list(policies or [DEFAULT])

    @property
    def bound(self) -> common.RetryPolicy:
        return common.RetryPolicy(maximum_attempts=max(each.max_attempts for each in self._policies) + LOST_WORKERS)

    def failure(self, error: Exception, attempt: int) -> ApplicationError:
        """The error for the history: masked, and without the chain of causes, which may hold a key too."""
        raised = Raised.of(error)
        policy = next((each for each in self._policies if _covers(each, error)), None)
        if policy is None or attempt >= policy.max_attempts or classify(error) == "fatal":
            return ApplicationError(raised.message, raised, type=raised.name, non_retryable=True)
        pause = min(policy.max_interval, policy.initial_interval * policy.backoff_factor ** (attempt - 1))
        return ApplicationError(raised.message, raised, type=raised.name, next_retry_delay=timedelta(seconds=pause))


def _covers(policy: RetryPolicy, error: Exception) -> bool:
    on = policy.retry_on
    if isinstance(on, type | Sequence):
        return isinstance(error, on if isinstance(on, type) else tuple(on))
    return on(error)
