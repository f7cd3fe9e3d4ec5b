"""Reading an experiment's traces a page at a time, whether the kit or MLflow's own autologging wrote them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking.environment import MLFLOW_DEFAULTS, environment_defaults
from kit.tracking.location import DATABASE, DEFAULT_FOLDER, default_experiment, sqlite_uri
from kit.tracking.session import current_session

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Trace, TraceInfo

INFOS_A_PAGE = 500  # The most that a server gives.
TRACES_A_PAGE = 100
_ROW_TAGS = {"row", "trial", "phase"}
_MLFLOWS_TAGS = {"mlflow.eval.requestId", "mlflow.trace.sourceScorer"}


@dataclass(frozen=True)
class Experiment:
    client: MlflowClient
    id: str
    name: str

    def __str__(self) -> str:
        return redact(f"the experiment {self.name!r} at {self.client.tracking_uri}")

    def infos(self, filter: str | None = None, page_size: int = INFOS_A_PAGE) -> Iterator[TraceInfo]:
        """Newest first, without spans.

        Each page starts from the last one's time. A page token is an offset, which makes late pages slow and shifts
        when a live agent adds a trace, so it serves only within one millisecond.
        """
        until, token, seen = None, None, set[str]()
        while True:
            clauses = [clause for clause in (filter, None if until is None else f"timestamp_ms <= {until}") if clause]
            page = self.client.search_traces(
                locations=[self.id],
                filter_string=" AND ".join(clauses) or None,
                max_results=page_size,
                page_token=token,
                include_spans=False,
            )
            yield from (trace.info for trace in page if trace.info.trace_id not in seen)
            if not (page and page.token):
                return
            last = page[-1].info.request_time
            token, seen = (page.token, seen) if last == until else (None, set())
            seen |= {trace.info.trace_id for trace in page if trace.info.request_time == last}
            until = last

    def traces(self, ids: Sequence[str]) -> Iterator[Trace]:
        """With their spans. One whose spans have not all arrived is not returned."""
        for batch in batched(ids, TRACES_A_PAGE, strict=False):
            if self.client.tracking_uri.startswith("databricks"):  # Its search has no filter on ids.
                yield from (self.client.get_trace(each, display=False) for each in batch)
                continue
            wanted = f"request_id IN ({', '.join(map(repr, batch))})"
            yield from self.client.search_traces(locations=[self.id], filter_string=wanted, max_results=len(batch))

    def before(self, later: TraceInfo) -> Iterator[Trace]:
        """The earlier traces of a trace's session, newest first."""
        if not (session := session_of(later)):
            return
        pattern = re.sub(r"""['"`\\]""", "_", session)  # A filter has no way to escape these.
        same = f"metadata.`mlflow.trace.session` {'=' if pattern == session else 'LIKE'} '{pattern}'"
        for info in self.infos(f"{same} AND timestamp_ms <= {later.request_time}", page_size=10):
            if info.trace_id != later.trace_id and session_of(info) == session:
                yield from self.traces([info.trace_id])


def session_of(info: TraceInfo) -> str | None:
    return info.trace_metadata.get("mlflow.trace.session")


def is_evaluation(info: TraceInfo) -> bool:
    """A row of the kit's or of `mlflow.genai.evaluate`, or a judge's own call."""
    return info.tags.keys() >= _ROW_TAGS or not _MLFLOWS_TAGS.isdisjoint(info.tags)


@contextmanager
def experiments(name: str | None = None) -> Iterator[list[Experiment]]:
    """The experiment of this name or id, by default the active one, in each store that may hold it."""
    with environment_defaults(MLFLOW_DEFAULTS):
        import mlflow

        if current_session() or mlflow.get_last_active_trace_id():
            mlflow.flush_trace_async_logging()
        try:
            clients = [mlflow.MlflowClient(uri) for uri in _uris()]
            if not (found := [each for client in clients if (each := _experiment(client, name))]):
                known = ", ".join(repr(e.name) for client in clients for e in client.search_experiments(max_results=10))
                mend = f"Name one with `experiment=` or --experiment: {known}."
                raise KitError(f"There is no experiment {name or default_experiment()!r}. {mend}")
            yield found
        except mlflow.MlflowException as error:
            raise KitError(redact(f"Cannot read the traces: {error}")) from None


def _uris() -> list[str]:
    import mlflow

    from kit.tracking.folder import open_folder

    if current_session() or mlflow.is_tracking_uri_set():
        return [mlflow.get_tracking_uri()]
    ours, mlflows = Path(DEFAULT_FOLDER).resolve(), Path.cwd()
    if (ours / DATABASE).exists() and os.access(ours, os.W_OK):
        open_folder(ours)  # It may have moved.
    if uris := [sqlite_uri(folder) for folder in (ours, mlflows) if (folder / DATABASE).exists()]:
        return uris
    raise KitError(f"There are no traces in {mlflows}. Go to the project's folder, or set MLFLOW_TRACKING_URI.")


def _experiment(client: MlflowClient, name: str | None) -> Experiment | None:
    session = current_session()
    if name:
        found = client.get_experiment_by_name(name) or (client.get_experiment(name) if name.isdecimal() else None)
    elif active := session.stores.current().experiment_id if session else os.environ.get("MLFLOW_EXPERIMENT_ID"):
        found = client.get_experiment(active)
    else:
        names = [default_experiment()] if "MLFLOW_EXPERIMENT_NAME" in os.environ else [default_experiment(), "Default"]
        found = next(filter(None, map(client.get_experiment_by_name, names)), None)
    return Experiment(client, found.experiment_id, found.name) if found else None
