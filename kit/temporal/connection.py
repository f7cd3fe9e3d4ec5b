"""Reaching a Temporal server, and saying so when it or its workers are not there."""

import asyncio
import functools
import logging
import os
import socket
from datetime import timedelta

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from kit.errors import KitError
from kit.models.retries import ModelUnavailable
from kit.redaction import add_secret, redact

CONNECT_SECONDS = 15.0
WORKER_WAIT_SECONDS = 60.0
LEASE_SECONDS = 15.0  # Work goes to another worker when its own has been silent for this long.
GRACE = timedelta(seconds=30)  # For the work in hand, when a worker is told to stop.


class Unreachable(ModelUnavailable):
    """No server or no worker answers. As after any outage, an evaluation reports the rows that it has."""


async def connect(address: str) -> Client:
    """A client for `address`. The namespace, TLS and API key come from the SDK's profile and `TEMPORAL_*` variables."""
    if "@" in address or "://" in address or not address.strip():
        raise KitError("A Temporal address is HOST:PORT, such as localhost:7233. A key goes in TEMPORAL_API_KEY.")
    try:
        settings = ClientConfig.load_client_connect_config()
    except (OSError, RuntimeError) as error:
        raise KitError(redact(f"Temporal's settings cannot be read: {error}. Check TEMPORAL_*.")) from None
    settings["target_host"] = address.strip()
    add_secret(settings.get("api_key", ""))
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            client = await Client.connect(**settings, runtime=_runtime())
            await client.count_workflows('WorkflowId = "kit"')  # Connecting checks neither the namespace nor the key.
    except RPCError as error:
        mend = "Check TEMPORAL_NAMESPACE and TEMPORAL_API_KEY."
        raise KitError(redact(f"The Temporal server at {address} refused: {error.message} {mend}")) from None
    except (RuntimeError, ValueError, TimeoutError) as error:
        over = " over TLS" if settings.get("tls") else ""
        raise Unreachable(
            f"No Temporal server answers at {address}{over}. Start one with `temporal server start-dev`, or check the "
            f"address and the TEMPORAL_TLS settings. ({redact(str(error))[:300] or 'It timed out.'})"
        ) from None
    return client


@functools.cache
def _runtime() -> Runtime:
    """Left alone, the SDK's core logs to standard output, where a command's results go."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio"))
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(LoggingConfig.default.filter, forwarding)))


def process_name() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"
