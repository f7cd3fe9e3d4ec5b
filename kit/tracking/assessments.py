"""What people said of a trace: its thumb, their comments and their corrections, with disagreements settled."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kit.values import digest

if TYPE_CHECKING:
    from mlflow.entities import TraceInfo

Thumb = str | Callable[[Any], bool | None] | None
"""The name of the feedback that is the thumb, or a function from each `Feedback` to True, False or None."""

NOTES = "mlflow.notes"  # The UI's field for free text.
_UP = {"true", "1", "+1", "yes", "up", "thumbsup", "👍", "good", "pass", "positive", "like", "helpful", "correct"}
_DOWN = {"false", "0", "-1", "no", "down", "thumbsdown", "👎", "bad", "fail", "negative", "dislike", "unhelpful"}
_DOWN |= {"incorrect", "nothelpful", "wrong"}
# A feedback such as `is_toxic` is true of a bad reply, so only these names are taken for a thumb unasked.
_PRAISE = re.compile(
    r"thumbs?|feedback|helpful(ness)?|useful|liked?|satisf\w+|(up)?vote|rating|correct(ness)?|good|ok|approv\w+"
    r"|accept\w*|quality|verdict|review|reaction|pass(ed)?"
)
_BLAME = re.compile(r"not?|non|down|bad|negative|poor|low|needs?|requires?")
# A session's feedback is on the whole conversation, and the others mark the work of a scorer.
_NOT_A_PERSONS = ("mlflow.trace.session", "mlflow.assessment.scorer", "mlflow.assessment.onlineScoring")


@dataclass
class Review:
    thumb: bool | None = None
    comment: str | None = None
    expectations: dict[str, Any] = field(default_factory=dict)
    split_vote: bool = False  # People gave opposite thumbs, so there is none.
    disputed: list[str] = field(default_factory=list)  # The names of expectations on which people differ.
    unread: list[str] = field(default_factory=list)  # The names of feedback that is no thumb.


def review_of(
    info: TraceInfo, thumb: Thumb = None, *, scales: Collection[str] = (), spans: Collection[str] | None = None
) -> Review:
    """Each person's last word counts. Feedback named in `scales` is no thumb. With `spans`, only theirs is read."""
    review, votes, comments, expected = Review(), dict[Any, bool](), [], dict[str, dict[str, Any]]()
    for each in by_people(info):
        if spans is not None and each.span_id and each.span_id not in spans:
            continue
        if each.expectation:
            if (value := _whole(each.expectation.value)) is not None and value != "":
                expected.setdefault(each.name, {})[digest(value)] = value
        elif (vote := None if each.name in scales else _vote(each, thumb)) is not None:
            votes[_person(each)] = vote and votes.get(_person(each), True)
            comments.append(each.rationale)
        elif isinstance(each.value, str) and (each.name == NOTES or "comment" in each.name.lower()):
            comments.append(each.value)
        else:
            review.unread.append(each.name)
    review.split_vote = len(set(votes.values())) > 1
    review.thumb = None if review.split_vote else next(iter(votes.values()), None)
    review.comment = "\n".join(dict.fromkeys(filter(None, comments))) or None
    review.disputed = [name for name, values in expected.items() if len(values) > 1]
    review.expectations = {name: values.popitem()[1] for name, values in expected.items() if len(values) == 1}
    return review


def by_people(info: TraceInfo) -> list[Any]:
    """Feedback and expectations that stand. `log_feedback` gives a thumb the source CODE, so that counts too."""
    latest = {}
    for each in sorted(info.assessments, key=lambda each: each.last_update_time_ms or 0):
        source, metadata = each.source.source_type, each.metadata or {}
        is_scorers = source != "HUMAN" and (source != "CODE" or "mlflow.assessment.sourceRunId" in metadata)
        is_given = each.expectation or (each.feedback and each.feedback.value is not None)
        if each.valid is False or is_scorers or not is_given:
            continue
        if not any(key.startswith(_NOT_A_PERSONS) for key in metadata):
            latest[each.name, bool(each.expectation), each.span_id, _person(each)] = each
    return list(latest.values())


def scales_in(assessments: Iterable[Any]) -> set[str]:
    """The names of feedback such as stars, of which a 1 is no thumbs-up."""
    numbers = (each for each in assessments if each.feedback and isinstance(each.value, int | float))
    return {each.name for each in numbers if each.value not in (-1, 0, 1)}


def _person(assessment: Any) -> tuple[str, str]:
    return assessment.source.source_type, assessment.source.source_id


def _vote(feedback: Any, thumb: Thumb) -> bool | None:
    if callable(thumb):
        return None if (vote := thumb(feedback)) is None else bool(vote)
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", feedback.name).lower())
    is_praise = any(map(_PRAISE.fullmatch, words)) and not any(map(_BLAME.fullmatch, words))
    if not (feedback.name == thumb if thumb else is_praise):
        return None
    value = re.sub(r"[\s_]|(?<=\w)-", "", str(_whole(feedback.value)).lower())
    return True if value in _UP else False if value in _DOWN else None


def _whole(value: Any) -> Any:
    """A server stores every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
