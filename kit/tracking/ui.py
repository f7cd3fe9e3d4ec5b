"""MLflow's UI on a project's store, served from this one process."""

import json
import logging
import os
import socket
import sqlite3
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking.environment import MLFLOW_DEFAULTS, environment_defaults
from kit.tracking.location import DATABASE, DATABASE_SCHEMES, DEFAULT_FOLDER, LOCK, sqlite_uri
from kit.tracking.recorded import EXPERIMENTS_A_SEARCH
from kit.tracking.runs import SUMMARY, run_link

if TYPE_CHECKING:
    from mlflow import MlflowClient

HOST = "127.0.0.1"
# MLflow has no setting for either. Its assistant needs `mlflow server`, and would open by itself on a first visit.
_HEAD = """<head><script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.assistant.panelOpen_v1", "false");
if (!location.hash) history.replaceState(null, "", %s);
</script><style>button[data-assistant-ui] { display: none }</style>"""


def serve(
    directory: str | os.PathLike[str] | None = None, port: int = 5000, ready: Callable[[str], object] = str
) -> None:
    """Serve the UI on loopback until interrupted. `ready` gets its address; port 0 takes any free port.

    `directory` is a project's folder, a store's folder or a database file.
    """
    with _listen(port) as listener, environment_defaults(MLFLOW_DEFAULTS):
        uri, folder = find_store(directory)
        from mlflow import MlflowClient
        from werkzeug.serving import make_server

        from kit.tracking import private
        from kit.tracking.folder import open_folder

        is_the_kits = uri == sqlite_uri(folder) and (folder.name == DEFAULT_FOLDER or (folder / LOCK).exists())
        if is_the_kits and os.access(folder, os.W_OK):
            open_folder(folder)  # It may have moved.
        try:
            page = first_page(client := MlflowClient(uri))
            app = private.web_app(uri, folder.as_uri())
        except Exception as error:
            raise KitError(redact(f"MLflow cannot open {uri}: {error}")) from None
        app.after_request(lambda response: _with_first_page(response, client))
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        # Each preview first asks for a cloud address, which a folder does not have, and then does without.
        logging.getLogger("mlflow.server.handlers").addFilter(lambda record: "presigned" not in record.getMessage())
        warnings.filterwarnings("ignore", module="mlflow")  # Its own deprecations, which no user can mend.
        server = make_server(HOST, port, app, threaded=True, fd=listener.fileno())
        ready(f"http://{HOST}:{listener.getsockname()[1]}/{page}")
        server.serve_forever()


def find_store(given: str | os.PathLike[str] | None) -> tuple[str, Path]:
    """Its URI, and the folder for new artifacts. A path that is given wins over `MLFLOW_TRACKING_URI`."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "") if given is None else ""
    path = Path(DEFAULT_FOLDER if given is None else given).expanduser().resolve()
    if uri.startswith(DATABASE_SCHEMES):
        return uri, path
    places = (path / DATABASE, path.parent / DATABASE) if given is None else (path / DEFAULT_FOLDER / DATABASE,)
    if file := next((each for each in (*places, path / DATABASE, path) if each.is_file()), None):
        if not _holds_runs(file):  # MLflow would add its tables to any other database.
            raise KitError(f"{file} is not an MLflow database. Name a project's folder, or its mlruns/{DATABASE}.")
        return sqlite_uri(file.parent, file.name), file.parent
    if uri:
        raise KitError(redact(f"MLFLOW_TRACKING_URI sends runs to {uri}, which has its own UI. Open that instead."))
    raise KitError(f"There are no runs in {path} yet. Run `kit eval` or call kit.track() first, or name their folder.")


def first_page(client: MlflowClient) -> str:
    """The summary of the latest compile, or else of the latest evaluation, or else the newest experiment."""
    experiments = client.search_experiments(max_results=EXPERIMENTS_A_SEARCH, order_by=["creation_time DESC"])
    if not (ids := [experiment.experiment_id for experiment in experiments]):
        return "#/"
    for parameter in ("optimizer", "data_hash"):
        for run in client.search_runs(ids, f"params.{parameter} LIKE '%'", max_results=1):
            files = {file.path for file in client.list_artifacts(run.info.run_id)}
            page = next((f"artifacts/{name}" for name in (SUMMARY, "summary.txt") if name in files), "")
            return run_link(run.info.experiment_id, run.info.run_id, page)
    return f"#/experiments/{ids[0]}/{'runs' if client.search_runs(ids[:1], max_results=1) else 'traces'}"


def _with_first_page(response: Any, client: MlflowClient) -> Any:
    from flask import request

    if request.path != "/" or response.status_code != 200:
        return response
    response.direct_passthrough = False
    head = _HEAD % json.dumps(first_page(client)).replace("<", "\\u003c")
    response.set_data(response.get_data(as_text=True).replace("<head>", head, 1))
    for header in ("ETag", "Last-Modified"):  # They are the file's, and the latest compile changes.
        response.headers.pop(header, None)
    response.headers["Cache-Control"] = "no-store"
    return response


def _holds_runs(file: Path) -> bool:
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(file)) as database:
        return bool(database.execute("PRAGMA table_info(experiment_tags)").fetchone())
    return False


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise KitError(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
