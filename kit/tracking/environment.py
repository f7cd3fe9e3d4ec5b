"""Changes to the process that tracking undoes when it is turned off."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from kit.redaction import redact

# Nothing but the model is contacted, standard output stays the program's, and a dead server costs seconds.
MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_ASYNC_TRACE_LOGGING_RETRY_TIMEOUT": "5",
}
TRACING_DEFAULTS = {
    # MLflow forgets an open trace after an hour, or when a thousand others are open.
    "MLFLOW_TRACE_BUFFER_MAX_SIZE": "1000000",
    "MLFLOW_TRACE_BUFFER_TTL_SECONDS": "31536000",
    # Else `random.seed` makes two traces share an id, and tracing uses up a program's random numbers.
    "MLFLOW_TRACE_USE_ISOLATED_RANDOM_ID_GENERATOR": "true",
    # Else an image is stored again for every span that is handed it, each time as a file.
    "MLFLOW_TRACE_EXTRACT_ATTACHMENTS": "false",
    "MLFLOW_ENABLE_ASYNC_TRACE_LOGGING": "true",
    # Else an application's own OpenTelemetry collector gets the traces, and the store none.
    "MLFLOW_ENABLE_OTLP_EXPORTER": "false",
}


@contextmanager
def redacted_logs(*loggers: str) -> Iterator[None]:
    """Mask what these libraries log. Their messages quote rows and providers' errors."""
    with ExitStack() as stack:
        for handler in (handler for name in loggers for handler in logging.getLogger(name).handlers):
            handler.addFilter(_redact_record)
            stack.callback(handler.removeFilter, _redact_record)
        yield


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


@contextmanager
def environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def variables_kept(*names: str) -> Iterator[None]:
    """MLflow's setters also export their values, which would send a child process's runs to this process's store."""
    before = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def only_warnings(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
