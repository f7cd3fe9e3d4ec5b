"""Each private name that the model layer uses, so that an upgrade which moves one fails by name."""

import inspect
import pkgutil

import pytest

CHAT = "langchain_core.language_models.chat_models:BaseChatModel"
PARAMETERS = {
    "dspy.clients.execution:execute": ["lm", "call"],
    "dspy.clients.execution:aexecute": ["lm", "call"],
    "dspy.clients.execution:_attempt": ["lm", "call", "backend", "provider", "state", "results"],
    "dspy.clients.execution:_aattempt": ["lm", "call", "backend", "provider", "state", "results"],
    "dspy.clients.execution:PreparedCall": ["request", "prompt", "options", "cache", "rollout_id", "n", "asynchronous"],
    "dspy.clients.execution:PreparedCall.key": ["self", "lm"],
    "dspy.clients.base_lm:record_history": ["client", "entry"],
    "dspy.clients.backend_selection:resolve": ["lm"],
    "dspy.clients.backend_selection:select_backend": ["lm", "options"],
    "dspy.clients.lm15_boundary:history_messages": ["request"],
    "dspy.clients.lm15_boundary:request_kwargs": ["request", "model_type"],
    "dspy.clients.model_metadata:model_info": ["provider", "model"],
    "dspy._vendor.lm15.registry:lookup": [],
    "dspy.predict.predict:resolve_adapter": ["lm", "adapter"],
    "dspy.predict.refine:_get_adapter": [],
    "dspy.streaming.streaming_listener:_get_adapter": [],
    "dspy:Adapter._call_preprocess": ["self", "lm", "lm_kwargs", "signature", "inputs"],
    "dspy:BaseLM._capability_engine.fget": ["self"],
    "langchain_core.language_models.chat_models:_has_finish_signal": [],
    f"{CHAT}._generate_with_cache": ["self", "messages", "stop", "run_manager"],
    f"{CHAT}._agenerate_with_cache": ["self", "messages", "stop", "run_manager"],
    f"{CHAT}._chat_model_stream_v3": ["self", "input"],
    f"{CHAT}._achat_model_stream_v3": ["self", "input"],
    f"{CHAT}._iter_v2_events": ["self", "messages"],
    f"{CHAT}._aiter_v2_events": ["self", "messages"],
    f"{CHAT}._replay_v2_events_for_cache_hit": ["self", "generations", "run_manager"],
    f"{CHAT}._areplay_v2_events_for_cache_hit": ["self", "generations", "run_manager"],
    f"{CHAT}._raise_if_stream_incomplete": ["self", "chunks"],
    f"{CHAT}._convert_cached_generations": ["self", "cache_val"],
    f"{CHAT}._get_llm_string": ["self", "stop"],
    f"{CHAT}._get_ls_params_with_defaults": ["self", "stop"],
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_name_is_where_the_kit_expects_it(name):
    expected = PARAMETERS[name]
    assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(expected)] == expected
