"""Pointing an alias at a program, and pointing it back."""

import json
import os
from typing import TYPE_CHECKING, Any, NamedTuple

from kit.bridge.saved import SavedProgram, is_in_mlflow
from kit.errors import KitError
from kit.tracking import registry
from kit.tracking.registry import Stored
from kit.tracking.weights import weights_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

FINGERPRINT, CONTENT = "kit.program", "kit.content"
MOST_ROLLBACKS = 200  # A tag holds 5,000 characters.


class Promotion(NamedTuple):
    """Where an alias points now, and where it pointed before."""

    name: str
    alias: str
    version: str
    previous: str | None
    description: str

    def __str__(self) -> str:
        if self.previous == self.version:
            return f"{self.name}@{self.alias} is version {self.version} already. {self.description}"
        was = f" (it was version {self.previous})" if self.previous else ""
        return f"{self.name}@{self.alias} is now version {self.version}{was}. {self.description}"


def promote(program: str | os.PathLike[str], alias: str, *, force: bool = False) -> Promotion:
    """Register `program`, which is anything that `kit.load` takes, and point `alias` ("NAME@ALIAS") at it.

    One that tested worse than the program it was compiled from is refused, unless `force` is set.
    """
    name, alias = registry.split_alias(alias)
    source = os.fspath(program)
    stored = registry.read_program(source) if is_in_mlflow(program) else Stored(SavedProgram.read(source), source)
    test = _test_of(stored.saved)
    if test and test["after"] < test["before"] - 1e-9 and not force:
        raise KitError(
            f"{source} tested worse than the program it was compiled from: {test['after']:.1%} against "
            f"{test['before']:.1%}. To promote it all the same, pass --force or force=True."
        )
    with registry.registry(f"{name}@{alias}", create=True) as client:
        history = _history(client, name, alias)
        version = _version_of(client, name, stored)
        return _point(client, name, alias, history if history[-1:] == [version] else [*history, version], history)


def rollback(alias: str) -> Promotion:
    """Point `alias` ("NAME@ALIAS") at the version that it had before. Call it again to go further back."""
    name, alias = registry.split_alias(alias)
    with registry.registry(f"{name}@{alias}") as client:
        current = registry.find_version(client, name, alias)
        history, existing = _history(client, name, alias), _versions(client, name)
        earlier = [version for version in history if version in existing]
        while earlier[-1:] == history[-1:]:
            earlier.pop()
        if not earlier:
            raise KitError(
                f"{name}@{alias} had no version before {current.version}. "
                f"Name one: kit promote models:/{name}/VERSION {name}@{alias}"
            )
        return _point(client, name, alias, earlier, history)


def _history(client: MlflowClient, name: str, alias: str) -> list[str]:
    """The alias's versions in order, up to today's, even if that was set in the UI."""
    aliases, tags = registry.aliases_of(client, name) or ({}, {})
    history = json.loads(tags.get(f"kit.history.{alias}", "[]"))
    return [*history, aliases[alias]] if alias in aliases and history[-1:] != [aliases[alias]] else history


def _point(client: MlflowClient, name: str, alias: str, history: list[str], was: list[str]) -> Promotion:
    client.set_registered_model_alias(name, alias, history[-1])
    client.set_registered_model_tag(name, f"kit.history.{alias}", json.dumps(history[-MOST_ROLLBACKS:]))
    description = client.get_model_version(name, history[-1]).description or ""
    return Promotion(name, alias, history[-1], was[-1] if was else None, description)


def _versions(client: MlflowClient, name: str) -> dict[str, str | None]:
    """The hash of each version's file."""
    quote = '"' if "'" in name else "'"
    found = client.search_model_versions(f"name = {quote}{name}{quote}")
    return {str(version.version): version.tags.get(CONTENT) for version in found}


def _version_of(client: MlflowClient, name: str, stored: Stored) -> str:
    """The version that holds this program, which is made if there is none."""
    if stored.version and stored.version.name == name:
        return str(stored.version.version)
    if registry.aliases_of(client, name) is None:
        client.create_registered_model(name)
    saved, content = stored.saved, registry.content_hash(stored.saved)
    if known := [version for version, held in _versions(client, name).items() if held == content]:
        return known[0]
    # A run of its own holds the copy, unmasked like a logged model's: what was tested is what is served.
    files = weights_of(saved, stored.name)
    run_id = client.create_run(_experiment_id(client), run_name=f"promote {name}").info.run_id
    client.log_text(run_id, saved.text(), registry.ARTIFACT)
    for file in files:
        client.log_artifact(run_id, str(file))
    client.set_terminated(run_id)
    tags = {FINGERPRINT: saved.fingerprint(), CONTENT: content}
    source = f"runs:/{run_id}/{registry.ARTIFACT}"
    return str(client.create_model_version(name, source, run_id, tags, description=_describe(saved)).version)


def _experiment_id(client: MlflowClient) -> str:
    """One for the copies alone, so that tidying a project's runs cannot delete a program that is being served."""
    from kit.tracking.stores import open_experiment

    return open_experiment(client, "kit-programs").experiment_id


def _test_of(saved: SavedProgram) -> dict[str, Any] | None:
    """Its recorded test, unless the file has been edited since."""
    made_by = saved.made_by or {}
    return made_by.get("test") if made_by.get("fingerprint") == saved.fingerprint() else None


def _describe(saved: SavedProgram) -> str:
    made_by = saved.made_by or {}
    origin = f", from run {made_by['run_id'][:8]}," if made_by.get("run_id") else ""
    test = _test_of(saved)
    score = f"scored {test['after']:.1%} on {test['rows']} test rows" if test else "has no test score"
    return f"Program {saved.fingerprint()}{origin} {score}."
