from importlib import import_module
from operator import attrgetter

import pytest

PRIVATE_NAMES = [
    "mlflow.tracing.context:_USER_TRACE_CONTEXT",
    "mlflow.tracing.provider:_get_mlflow_span_processor",
    "mlflow.tracing.provider:mlflow_runtime_context._current_context",
    "mlflow.tracing.provider:provider.reset",
    "mlflow.tracing.processor.base_mlflow:flush_all_batch_processors",
    "mlflow.tracing.processor.mlflow_v3:MlflowV3SpanProcessor._get_basic_trace_metadata",
    "mlflow.tracing.processor.mlflow_v3:MlflowV3SpanProcessor._get_basic_trace_tags",
    "mlflow.tracing.fluent:_set_last_active_trace_id",
    "mlflow.tracing.fluent:_EVAL_REQUEST_ID_TO_TRACE_ID",
    "mlflow.tracing.client:TracingClient._upload_trace_data",
    "mlflow.tracing.client:TracingClient._upload_attachments",
    "mlflow.tracing.trace_manager:InMemoryTraceManager.pop_trace",
    "mlflow.tracing.utils.truncation:_get_truncated_preview",
    "mlflow.tracking.fluent:_active_experiment_id",
    "mlflow.tracking.fluent:_get_experiment_id",
    "mlflow.tracking._tracking_service.utils:_tracking_uri",
    "mlflow.tracking._tracking_service.utils:_get_store",
    "mlflow.tracking._tracking_service.utils:_SERVER_ARTIFACT_ROOT_ENV_VAR",
    "mlflow.store.db.utils:_initialize_tables",
    "mlflow.store.tracking.dbmodels.models:SqlAssessments.from_mlflow_entity",
    "mlflow.server.handlers:_get_tracking_store",
    "mlflow.utils.autologging_utils:AUTOLOGGING_INTEGRATIONS",
    "opentelemetry.sdk.trace:_Span",
    "dspy.utils.callback:_get_active_callbacks",
    "dspy.utils.parallelizer:ParallelExecutor.execute",
]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_the_private_name_is_still_there(name):
    module, _, attribute = name.partition(":")
    owner, _, last = attribute.rpartition(".")
    assert hasattr(attrgetter(owner)(import_module(module)) if owner else import_module(module), last)
