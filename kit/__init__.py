"""Tune the prompts of an unedited LangGraph graph with DSPy, measure the gain, and run it durably."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kit.bridge.nodes import node as node
    from kit.errors import KitError as KitError
    from kit.evaluation import graders as graders
    from kit.evaluation.check import acheck as acheck
    from kit.evaluation.check import check as check
    from kit.evaluation.comparison import compare as compare
    from kit.evaluation.conversations.users import simulated_user as simulated_user
    from kit.evaluation.data import examples as examples
    from kit.evaluation.evaluate import aevaluate as aevaluate
    from kit.evaluation.evaluate import evaluate as evaluate
    from kit.evaluation.program import GraphProgram as GraphProgram
    from kit.evaluation.program import load as load
    from kit.evaluation.task import Task as Task
    from kit.evaluation.traces.reading import examples_from_traces as examples_from_traces
    from kit.evaluation.traces.splitting import split_examples as split_examples
    from kit.evaluation.versions import compare_versions as compare_versions
    from kit.models.budget import Budget as Budget
    from kit.models.factory import chat_model as chat_model
    from kit.models.factory import lm as lm
    from kit.optimize.compile import acompile as acompile
    from kit.optimize.compile import compile as compile
    from kit.optimize.judges import acompile_judge as acompile_judge
    from kit.optimize.judges import compile_judge as compile_judge
    from kit.optimize.race import Race as Race
    from kit.runtime.checkpoints import checkpointer as checkpointer
    from kit.runtime.messages import Messages as Messages
    from kit.runtime.tools import tool as tool
    from kit.tracking import track as track

# Names load on first use: the three libraries take seconds to import, and `kit --help` needs none of them.
_HOMES = {
    "Budget": "kit.models.budget",
    "GraphProgram": "kit.evaluation.program",
    "KitError": "kit.errors",
    "Messages": "kit.runtime.messages",
    "Race": "kit.optimize.race",
    "Task": "kit.evaluation.task",
    "acheck": "kit.evaluation.check",
    "acompile": "kit.optimize.compile",
    "acompile_judge": "kit.optimize.judges",
    "aevaluate": "kit.evaluation.evaluate",
    "chat_model": "kit.models.factory",
    "check": "kit.evaluation.check",
    "checkpointer": "kit.runtime.checkpoints",
    "compare": "kit.evaluation.comparison",
    "compare_versions": "kit.evaluation.versions",
    "compile": "kit.optimize.compile",
    "compile_judge": "kit.optimize.judges",
    "evaluate": "kit.evaluation.evaluate",
    "examples": "kit.evaluation.data",
    "examples_from_traces": "kit.evaluation.traces.reading",
    "graders": "kit.evaluation.graders",
    "lm": "kit.models.factory",
    "load": "kit.evaluation.program",
    "node": "kit.bridge.nodes",
    "simulated_user": "kit.evaluation.conversations.users",
    "split_examples": "kit.evaluation.traces.splitting",
    "tool": "kit.runtime.tools",
    "track": "kit.tracking",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kit' has no attribute {name!r}")
        home = import_module(_HOMES[name])
        globals()[name] = home if name == "graders" else getattr(home, name)
        return globals()[name]
