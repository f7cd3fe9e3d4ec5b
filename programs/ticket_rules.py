"""The help desk's policies and routing rules, as plain data and functions."""

from collections.abc import Sequence

POLICIES = {
    "billing": "Wrong charges are refunded within 5 days.",
    "delivery": "Late parcels are replaced after 10 days.",
    "returns": "Items can be returned for 30 days.",
    "login": "We email a reset link that lasts 24 hours.",
}
URGENT = "urgent"
NO_OBJECTION = "none"
MAX_DRAFTS = 3


def is_approved(objections: Sequence[str]) -> bool:
    """`objections` holds the review of each draft so far."""
    return bool(objections) and objections[-1] == NO_OBJECTION


def reason_to_escalate(category: str, objections: Sequence[str], over_cap: bool) -> str | None:
    """Why a person must take the ticket in place of another draft, if there is a reason."""
    if category == URGENT:
        return "urgent"
    if len(set(objections)) < len(objections):
        return "same objection twice"
    if len(objections) >= MAX_DRAFTS:
        return "too many drafts"
    return "cost cap" if over_cap else None
