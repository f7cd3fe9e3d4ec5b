"""DSPy's fine-tuning interface for the local model: chats in, a GGUF file out."""

import importlib.util
import json
import math
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import dspy
from dspy import lm15
from dspy.clients.utils_finetune import TrainDataFormat, TrainingStatus
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from kit import progress
from kit.errors import KitError, MissingExtra
from kit.models.local import weights
from kit.models.local.runtime import Runtime, check_supported, runtime_for
from kit.models.local.shortening import KnownPrompt, Messages, shortened, undated
from kit.models.local.trained import KEY, Training, sha256_of, trained_folder
from kit.values import digest

Chat = dict[str, Any]  # As for OpenAI's fine-tuning, with the `response_format` and `call_site` if known.

_NEEDS = ("torch", "transformers", "peft")
_RECIPE_VERSION = 1  # Raise it when the same chats and settings would give other weights.
_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 2, 20, 100
_LEARNING_RATE_AT_WIDTH_ONE = 0.576
_ONE_IN_FULL = 128  # So that the model has seen a whole prompt by the time that its author edits one.
_REQUEST_PARTS = ("messages", "tools", "response_format")
_STAND_IN_FIELD = "the part of the prompt that differs from call to call"

_one_at_a_time = threading.Lock()


class TrainSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    epochs: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    rank: PositiveInt = 16
    batch_size: PositiveInt = 8
    seed: int = 0


class LocalJob(dspy.TrainingJob):
    def status(self) -> TrainingStatus:
        if self.cancelled():
            return TrainingStatus.cancelled
        if not self.done():
            return TrainingStatus.running
        return TrainingStatus.failed if isinstance(self.result(), Exception) else TrainingStatus.succeeded

    def set_result(self, result: Any) -> None:
        if not self.cancelled():
            super().set_result(result)


class LocalProvider(dspy.Provider):
    def __init__(self, source: str, context: int) -> None:
        super().__init__()
        self.finetunable, self.TrainingJob = True, LocalJob
        self.source, self.context = source, context

    @property
    def base(self) -> str:
        """A trained model is trained again from where it started."""
        return training.base if (training := Training.of(Path(self.source))) else self.source

    def check(self, train_kwargs: dict[str, Any] | None) -> TrainSettings:
        """Refuse now what would fail once the chats are paid for."""
        if not all(map(importlib.util.find_spec, _NEEDS)):
            raise MissingExtra("train")
        try:
            settings = TrainSettings.model_validate(train_kwargs or {})
        except ValidationError as error:
            problem, known = error.errors()[0], ", ".join(TrainSettings.model_fields)
            raise KitError(f"train_kwargs has {problem['loc']}: {problem['msg']}. The settings are {known}.") from None
        weights.checkpoint_folder(self.base)
        return settings

    def finetune(
        self, job: LocalJob, model: str, train_data: list[Chat], train_data_format: Any, train_kwargs: Any = None
    ) -> str:
        settings = self.check(train_kwargs)
        if train_data_format not in (None, TrainDataFormat.CHAT) or not train_data:
            raise KitError("The local model is trained on chats, and got none. Check that some runs pass the metric.")
        runtime, by_site = runtime_for(self.base, self.context), defaultdict(list)
        for chat in train_data:
            by_site[str(chat.get("call_site"))].append(_turns(runtime, chat))
        sites = [sorted(by_site[name], key=_undated_digest) for name in sorted(by_site)]
        known = [KnownPrompt.learn(each) for each in sites]
        examples = self._examples(runtime, sites, known)
        training = Training(
            base=self.base,
            context=self.context,
            prompts=known,
            dspy_format=not any("call_site" in chat for chat in train_data),
            follows_tools=any(chat["messages"][-2]["role"] == "tool" for chat in train_data),
            chats=len(train_data),
            settings=self._filled_in(settings, len(examples)).model_dump(),
        )
        texts = [list(map(_undated_digest, each)) for each in sites]
        key = digest([_RECIPE_VERSION, weights.version_of(self.base), training, texts])
        folder = trained_folder() / f"{Path(self.base).name}-{key}"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with _one_at_a_time, FileLock(folder / "lock"):
                finished = next(filter(_is_intact, folder.glob("*.gguf")), None)
                return str(finished or _train(job, examples, training, folder))
        except OSError as error:
            raise KitError(f"Cannot write in {folder}: {error}. Set KIT_CACHE_DIR to a place with space.") from error

    def _examples(self, runtime: Runtime, sites: list[list[Messages]], known: Sequence[KnownPrompt]) -> list[Any]:
        """The very tokens that the runtime will send, and those that it should get back."""
        end, examples = runtime.server.end_of_turn(), []
        for each in sites:
            for number, (*prompt, reply) in enumerate(each, 1):
                short = shortened(prompt, known) or prompt
                answer = runtime.server.tokens(reply["content"] + end, opens_prompt=False)
                for form in [short, prompt] if number % _ONE_IN_FULL == 0 and short != prompt else [short]:
                    examples.append((runtime.server.tokens(runtime.in_template(form), opens_prompt=True), answer))
        if not (fitting := [each for each in examples if len(each[0]) + len(each[1]) <= self.context]):
            raise KitError(f"Every chat is longer than the model's {self.context} tokens. Raise kit.lm(context=).")
        if len(fitting) < len(examples):
            progress.say(f"{len(examples) - len(fitting)} chats over {self.context} tokens are left out of training.")
        return fitting

    def _filled_in(self, settings: TrainSettings, examples: int) -> TrainSettings:
        width = json.loads((weights.checkpoint_folder(self.base) / "config.json").read_bytes())["hidden_size"]
        enough = math.ceil(_FEWEST_STEPS / math.ceil(examples / settings.batch_size))
        epochs = settings.epochs or min(max(_USUAL_EPOCHS, enough), _MOST_EPOCHS)
        rate = settings.learning_rate or _LEARNING_RATE_AT_WIDTH_ONE / width
        return settings.model_copy(update={"epochs": epochs, "learning_rate": rate})


def _turns(runtime: Runtime, chat: Chat) -> Messages:
    if "call_site" not in chat and _STAND_IN_FIELD in str(chat.get("messages", [""])[0]):
        mend = "Pass the optimizer to the kit instead: kit.compile(graph, metric, optimizer=optimizer, ...)."
        raise KitError(f"These chats are not what the graph's LangChain call sends. {mend}")
    request = lm15.request_from_openai_chat({"model": "local", **{k: chat[k] for k in _REQUEST_PARTS if k in chat}})
    *earlier, reply = request.messages
    if reply.role != "assistant" or not earlier:
        raise KitError("Each chat to train on must have a prompt, and end with the assistant's reply.")
    if calls := tuple(part for part in reply.parts if part.type == "tool_call"):  # A turn is calls or words.
        request = replace(request, messages=(*earlier, replace(reply, parts=calls)))
    check_supported(request)
    return runtime.turns(request, to_train=True)


def _undated_digest(turns: Messages) -> str:
    """The same on whatever day, so that training resumes after midnight."""
    return digest([[turn["role"], *map(undated, turn["content"].split("\n"))] for turn in turns])


def _is_intact(file: Path) -> bool:
    return file.stem.endswith(sha256_of(file)[:12])


def _train(job: LocalJob, examples: list[Any], training: Training, folder: Path) -> Path:
    from kit.models.local.convert import convert  # First, as it loads numpy whole.

    # isort: split
    from kit.models.local import lora

    name, settings = Path(training.base).name, training.settings
    plan = lora.batches(examples, *(int(settings[each]) for each in ("batch_size", "epochs", "seed")))
    state, merged, draft = folder / "state.pt", folder / "merged", folder / "weights.draft"
    base, rate = weights.checkpoint_folder(training.base), settings["learning_rate"]
    trainer = lora.Trainer(
        base, plan, state, rank=int(settings["rank"]), learning_rate=rate, seed=int(settings["seed"])
    )
    done = len(trainer.losses)
    start = f"Resuming the training of {name} at step {done} of" if done else f"Training {name} for"
    progress.say(f"{start} {len(plan)} steps, on {training.chats} chats ({trainer.device.type}).")
    with progress.bar("training", len(plan)) as bar:
        bar.unit = "step"
        bar.update(done)
        for step, loss in enumerate(trainer.steps(), done + 1):
            if not math.isfinite(loss):
                raise KitError(f"Training diverged at step {step}. Give a learning_rate below {rate:g}.")
            if job.cancelled() or not threading.main_thread().is_alive():
                trainer.save()
                raise KitError(f"Training stopped at step {step} of {len(plan)}. Run it again to carry on.")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if bar.disable and step % (stretch := math.ceil(len(plan) / 10)) == 0:
                progress.say(f"step {step} of {len(plan)}: loss {sum(trainer.losses[-stretch:]) / stretch:.3f}")
    trainer.save()
    trainer.merge_into(merged)
    losses = [round(loss, 4) for loss in trainer.losses]
    convert(merged, draft, {KEY: training.model_copy(update={"losses": losses}).model_dump_json()})
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    result = draft.replace(folder / f"{name}-{sha256_of(draft)[:12]}.gguf")
    shutil.rmtree(merged)
    state.unlink()
    return result
