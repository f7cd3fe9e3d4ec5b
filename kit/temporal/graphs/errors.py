"""Why a graph cannot be a workflow. A worker still serves such a graph's rows."""

from kit.errors import KitError


class NotAdaptable(KitError):
    """The graph uses something that a workflow cannot have."""


class NoMemoryBetweenSteps(NotAdaptable):
    def __init__(self, node: str) -> None:
        super().__init__(
            f"The subgraph in node {node!r} has checkpointer=True, and would forget between steps on Temporal. "
            "Keep what it must remember in the outer graph's state."
        )
