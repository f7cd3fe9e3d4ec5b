"""llama.cpp's server, on threads of this process. It listens on loopback and needs a key that never leaves it.

Python talks to it over HTTP rather than through its bindings, because a read from a socket can be interrupted and
abandoned at exit, and a call into C++ cannot.
"""

import atexit
import http.client
import json
import os
import secrets
import threading
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dspy import lm15

from kit.models.failures import ModelSetupError

# llama.cpp notices a cancelled request, or the end of the process, only between batches. Larger ones are no faster.
_BATCH_TOKENS = 128
# OpenMP's default of 300,000 burns the time slice that the thread being waited for needs when cores are shared.
_SPINS_BEFORE_SLEEP = "1000"
_MOST_THREADS = 8

_lifecycle = threading.Lock()
exiting = threading.Event()


class Server:
    def __init__(self, weights: Path, context: int, snapshots: Path) -> None:
        self._key = secrets.token_urlsafe(32)
        self._owner = os.getpid()
        with _lifecycle:
            llama = _import_llama()
            atexit.register(self._stop_at_exit)
            self._native = None
            try:
                self._native = llama.Server(self._parameters(llama, weights, context, snapshots))
            except RuntimeError as error:
                raise ModelSetupError(
                    f"llama.cpp cannot load {weights}. It is damaged, or too large for this machine's memory. "
                    "Delete it to fetch it again, or name another model."
                ) from error
        self.address = urlsplit(self._native.listening_address).netloc

    def _parameters(self, llama: Any, weights: Path, context: int, snapshots: Path) -> Any:
        parameters = llama.CommonParams()
        parameters.model.path = str(weights)
        parameters.hostnames, parameters.port, parameters.api_keys = ["127.0.0.1"], 0, [self._key]
        parameters.ui, parameters.verbosity, parameters.n_threads_http = False, -1, 2
        parameters.n_ctx, parameters.n_parallel = context, 1
        parameters.n_batch = parameters.n_ubatch = _BATCH_TOKENS
        parameters.warmup = parameters.fit_params = False
        parameters.enable_reasoning = 0
        # Flash attention rounds differently by batch size, so a reply would depend on how much of it was cached.
        parameters.flash_attn_type = llama.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
        parameters.cache_ram_mib, parameters.slot_save_path = 0, f"{snapshots}{os.sep}"
        for cpu in (parameters.cpuparams, parameters.cpuparams_batch):
            cpu.n_threads, cpu.poll = thread_count(), 0
        return parameters

    def _stop_at_exit(self) -> None:
        exiting.set()
        with _lifecycle:
            if os.getpid() == self._owner:
                self._native = None

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            return _checked(json.load(self._send(connection, path, body)))

    def tokens(self, text: str, *, opens_prompt: bool) -> list[int]:
        return self.post("/tokenize", {"content": text, "add_special": opens_prompt})["tokens"]

    def end_of_turn(self) -> str:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", "/props", headers={"Authorization": f"Bearer {self._key}"})
            return _checked(json.load(connection.getresponse()))["eos_token"]

    def stream(self, path: str, body: dict[str, Any]) -> Generator[dict[str, Any]]:
        """Closing the generator cancels the request."""
        with (
            closing(http.client.HTTPConnection(self.address)) as connection,
            self._send(connection, path, {**body, "stream": True}) as response,
        ):
            if response.status != http.client.OK:
                _checked(json.load(response))
            for line in response:
                if line.startswith(b"data: "):
                    yield _checked(json.loads(line.removeprefix(b"data: ")))

    def _send(self, connection: http.client.HTTPConnection, path: str, body: Any) -> http.client.HTTPResponse:
        connection.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {self._key}"})
        return connection.getresponse()


def thread_count() -> int:
    if stated := os.environ.get("KIT_LOCAL_THREADS", "").strip():
        if not stated.isdecimal() or not 1 <= int(stated) <= 512:
            raise ModelSetupError(f"KIT_LOCAL_THREADS is {stated!r}. Set it to a number of threads, or unset it.")
        return int(stated)
    from joblib import cpu_count  # it knows about affinity masks and container quotas

    return min(cpu_count(only_physical_cores=True), _MOST_THREADS)


def _import_llama() -> Any:
    """OpenMP reads its settings once, when the library is loaded."""
    ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if ours:
        os.environ["GOMP_SPINCOUNT"] = _SPINS_BEFORE_SLEEP
    try:
        import xllamacpp
    finally:
        if ours:
            del os.environ["GOMP_SPINCOUNT"]
    return xllamacpp


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    if error := reply.get("error"):
        if error.get("type") == "exceed_context_size_error":
            raise lm15.ContextLengthError(f"{error['message']}. Shorten the inputs, or raise kit.lm(context=).")
        raise lm15.InvalidRequestError(f"llama.cpp refused the request: {error['message']}")
    return reply
