"""Each private name that the model layer calls, so that an upgrade which moves one fails by name.

Those that it replaces are checked when they are replaced.
"""

import inspect
import pkgutil

import pytest

CHAT = "langchain_core.language_models.chat_models:BaseChatModel"
PARAMETERS = {
    "dspy.clients.execution:prepare": ["lm", "prompt"],
    "dspy.clients.execution:_engine": ["lm", "call", "asynchronous"],
    "dspy.clients.execution:PreparedCall.key": ["self", "lm"],
    "dspy.clients.backend_selection:select_backend": ["lm", "options"],
    "dspy.clients.costs:estimate_cost": ["response", "provider", "requested_model", "request"],
    "dspy.clients.lm15_boundary:history_messages": ["request"],
    "dspy.clients.lm15_boundary:request_kwargs": ["request", "model_type"],
    "dspy.clients.model_metadata:model_info": ["provider", "model"],
    "dspy._vendor.lm15.registry:lookup": [],
    "dspy:Adapter._call_preprocess": ["self", "lm", "lm_kwargs", "signature", "inputs"],
    f"{CHAT}._iter_v2_events": ["self", "messages"],
    f"{CHAT}._aiter_v2_events": ["self", "messages"],
    f"{CHAT}._replay_v2_events_for_cache_hit": ["self", "generations", "run_manager"],
    f"{CHAT}._areplay_v2_events_for_cache_hit": ["self", "generations", "run_manager"],
    f"{CHAT}._convert_cached_generations": ["self", "cache_val"],
    f"{CHAT}._get_llm_string": ["self", "stop"],
    f"{CHAT}._get_ls_params_with_defaults": ["self", "stop"],
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_name_is_where_the_kit_expects_it(name):
    expected = PARAMETERS[name]
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(expected)] == expected
