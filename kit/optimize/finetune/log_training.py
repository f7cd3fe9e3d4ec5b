"""What training leaves in a compile's MLflow run: the weights, their settings and their loss curve."""

import functools
import math
from statistics import fmean
from typing import Any

from kit import tracking
from kit.evaluation.program import GraphProgram
from kit.models.local.trained import Training

MOST_POINTS = 100


def log_training(run: tracking.TrackedRun, program: GraphProgram) -> None:
    files = program.trained_files()
    for number, file in enumerate(files, 1):
        training, name = Training.of(file), f"training_{number}" if len(files) > 1 else "training"
        assert training
        run.file(file.name, file)  # Beside program.json, as on disk.
        run.params(
            {name: {"model": file.stem, "base": training.base_name, "chats": training.chats, **training.settings}}
        )
        losses, stride = training.losses, math.ceil(len(training.losses) / MOST_POINTS)
        curve = {min(at + stride, len(losses)): fmean(losses[at : at + stride]) for at in range(0, len(losses), stride)}
        for step, loss in curve.items():
            run.metrics({f"{name}_loss": loss}, step)
        run.figure(f"{name}_loss.png", functools.partial(_draw, file.stem, curve))


def _draw(title: str, curve: dict[int, float], figure: Any) -> None:
    axes = figure.subplots()
    axes.plot(list(curve), list(curve.values()))
    axes.set(title=title, xlabel="Step", ylabel="Loss on the replies", yscale="log")
