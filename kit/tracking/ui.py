"""MLflow's UI on a project's store, served from this one process."""

import logging
import os
import socket
import warnings
from collections.abc import Callable
from pathlib import Path

from kit.errors import KitError
from kit.redaction import redact
from kit.tracking.environment import MLFLOW_DEFAULTS, environment_defaults
from kit.tracking.location import DATABASE, DEFAULT_FOLDER, sqlite_uri

HOST = "127.0.0.1"


def serve(
    directory: str | os.PathLike[str] = DEFAULT_FOLDER, port: int = 5000, ready: Callable[[str], object] = str
) -> None:
    """Serve the UI on loopback until interrupted. `ready` gets its address; port 0 takes any free port."""
    folder = Path(directory).expanduser().resolve()
    uri = _store(folder)
    with _listen(port) as listener, environment_defaults(MLFLOW_DEFAULTS):
        from mlflow import MlflowClient
        from werkzeug.serving import make_server

        from kit.tracking import private
        from kit.tracking.folder import open_folder

        if uri == sqlite_uri(folder) and os.access(folder, os.W_OK):
            open_folder(folder)  # It may have moved.
        try:
            [newest] = MlflowClient(uri).search_experiments(max_results=1, order_by=["creation_time DESC"])
            app = private.web_app(uri, folder.as_uri())
        except Exception as error:
            raise KitError(redact(f"MLflow cannot open {uri}: {error}")) from None
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="mlflow")  # Its own deprecations, which no user can mend.
        server = make_server(HOST, port, app, threaded=True, fd=listener.fileno())
        ready(f"http://{HOST}:{listener.getsockname()[1]}/#/experiments/{newest.experiment_id}/runs")
        server.serve_forever()


def _store(folder: Path) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith(("sqlite:", "postgresql", "mysql", "mssql")):
        return uri
    if (folder / DATABASE).is_file():
        return sqlite_uri(folder)
    if uri:
        raise KitError(redact(f"MLFLOW_TRACKING_URI sends runs to {uri}, which has its own UI. Open that instead."))
    raise KitError(
        f"There are no runs in {folder} yet. Run `kit eval` or call kit.track() first, or name their folder."
    )


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise KitError(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
