"""Logging a tuned graph as an MLflow model from code: its source files and its saved program, with no pickle."""

import json
import os
import shutil
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from kit import context
from kit.errors import KitError
from kit.redaction import redact, redact_value
from kit.sources import defined_in, module_name, project_files, split_target
from kit.tracking.session import is_tracking
from kit.tracking.source_secrets import refuse_secrets

_ENTRY = "import mlflow\n\nfrom kit.tracking.served import TunedGraph\n\nmlflow.models.set_model(TunedGraph())\n"


def log_model(
    graph: str,
    program: str | os.PathLike[str],
    *,
    name: str = "graph",
    lm: Any = None,
    run_id: str | None = None,
) -> str:
    """Log `graph` ("FILE.py:name", a graph or a task) with the prompts saved at `program`, and return its URI.

    `lm` is a name for `kit.lm`, or a model that its name and plain settings can rebuild. Without it, the loaded graph
    uses the task's model, or else whatever DSPy is configured with.
    """
    if not is_tracking():
        raise KitError("Tracking is off, so there is nowhere to log the model. Call kit.track() first.")
    path, variable = split_target(graph)
    if not (variable and Path(path).is_file()):
        raise KitError(f"{graph!r} is not a graph in a file. Give it as FILE.py:name, with a file that exists.")
    import mlflow

    from kit.bridge.saved import SavedProgram
    from kit.tracking.served import FORMAT, load_tuned, model_settings
    from kit.tracking.weights import weights_of

    source = Path(path).resolve()
    load_tuned(defined_in(source, variable), program, lm if hasattr(lm, "kwargs") else None)
    weights = weights_of(SavedProgram.read(Path(program)), program)
    files = project_files(source)
    for file in files.values():
        refuse_secrets(file)
    settings = {"format": FORMAT, "module": module_name(source), "variable": variable, **model_settings(lm)}
    with tempfile.TemporaryDirectory() as folder:
        code, saved, entry = (Path(folder, part) for part in ("code", "program.json", "kit_model.py"))
        for relative, file in files.items():
            (code / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, code / relative)
        shutil.copyfile(program, saved)
        entry.write_text(_ENTRY)
        run = context.current().tracking_run
        # `mlflow.pyfunc.log_model` is this call, with tracing turned off in every thread meanwhile.
        return mlflow.models.Model.log(
            artifact_path=None,
            flavor=mlflow.pyfunc,
            name=name,
            run_id=run_id or (run and run.id),
            python_model=str(entry),
            artifacts={"program": str(saved)} | {file.stem: str(file) for file in weights},
            code_paths=[str(each) for each in code.iterdir()],
            model_config=redact_value(settings),
            pip_requirements=[_requirement(each) for each in ("langgraph-dspy-kit", "dspy", "langgraph")],
        ).model_uri


def _requirement(name: str) -> str:
    """As `pip freeze` has it. In a registry, the name of a package that came from elsewhere may be a stranger's."""
    installed = distribution(name)
    if not (origin := json.loads(installed.read_text("direct_url.json") or "{}")):
        return f"{name}=={installed.version}"
    vcs = origin.get("vcs_info")
    return redact(f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else f"{name} @ {origin['url']}")
