"""Whether a model can be shown a picture."""

import dspy

from kit import context
from kit.private.dspy.providers import listed_with_vision, route_of


def reads_images(lm: dspy.BaseLM | None = None) -> bool:
    """By the list that DSPy ships, so False for a model that is not in it. By default, of the model now in use."""
    lm = lm or context.current().lm or dspy.settings.lm
    route = lm and route_of(lm)
    return bool(route) and listed_with_vision(route.provider, route.model)
