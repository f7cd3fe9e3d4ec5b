"""Training a LoRA adapter and merging it into its checkpoint. Only this file needs PyTorch."""

import math
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

from kit.files import drafting
from kit.models.local.server import thread_count

Tokens = tuple[list[int], list[int]]  # A prompt's and its reply's.

SECONDS_BETWEEN_SAVES = 20
_TOKENS_A_PASS, _MOST_PADDING = 2048, 160
_SHORT_ROW = 512
_BATCHES_SORTED_TOGETHER = 12
_WARM_UP = 0.06
_ALPHA = 32  # The same at every rank, so that the best learning rate is too.


def batches(examples: Sequence[Tokens], batch_size: int, epochs: int, seed: int) -> list[list[Tokens]]:
    """Rows of like length go together, so that little is padding."""
    shuffler, planned = random.Random(seed), []
    for _ in range(epochs):
        order, stretch = shuffler.sample(examples, len(examples)), batch_size * _BATCHES_SORTED_TOGETHER
        order = [
            row for start in range(0, len(order), stretch) for row in sorted(order[start : start + stretch], key=_size)
        ]
        epoch = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
        planned += shuffler.sample(epoch, len(epoch))
    return planned


class Trainer:
    """Carries on from `state`, if an earlier one was stopped."""

    def __init__(
        self, base: Path, plan: list[list[Tokens]], state: Path, *, rank: int, learning_rate: float, seed: int
    ) -> None:
        self._base, self._plan, self._state, self._learning_rate = base, plan, state, learning_rate
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._dtype = torch.bfloat16 if _is_fast_in_bfloat16(self.device) else torch.float32
        torch.set_num_threads(thread_count())
        transformers.logging.disable_progress_bar()
        longest = max(_size(row) for batch in plan for row in batch)
        # On a CPU the fused kernel's backward pass is slow, and it is needed only to save memory.
        attention = "eager" if self.device.type == "cpu" and longest <= _SHORT_ROW else "sdpa"
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base, dtype=self._dtype, use_safetensors=True, attn_implementation=attention
        )
        if longest > _TOKENS_A_PASS:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            config = peft.LoraConfig(r=rank, lora_alpha=_ALPHA, target_modules="all-linear")
            self._model: Any = peft.get_peft_model(model, config).to(self.device).train()
        self._trained = [weights for weights in self._model.parameters() if weights.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        self.losses: list[float] = []
        if state.exists():
            saved = torch.load(state, map_location="cpu", weights_only=True)
            peft.set_peft_model_state_dict(self._model, saved["adapter"])
            self._optimizer.load_state_dict(saved["optimizer"])
            self.losses = saved["losses"]

    def steps(self) -> Iterator[float]:
        """The loss of each step that is still to do."""
        saved_at = time.monotonic()
        for step in range(len(self.losses), len(self._plan)):
            rising, falling = (step + 1) / math.ceil(_WARM_UP * len(self._plan)), 1 - step / len(self._plan)
            self._optimizer.param_groups[0]["lr"] = self._learning_rate * min(rising, falling)
            self.losses.append(self._step(self._plan[step]))
            if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES and math.isfinite(self.losses[-1]):
                self.save()
                saved_at = time.monotonic()
            yield self.losses[-1]

    def _step(self, batch: list[Tokens]) -> float:
        scored, total = sum(len(reply) for _, reply in batch), 0.0
        for rows in _passes(batch):
            loss = self._summed_loss(rows) / scored
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0, foreach=self.device.type != "mps")
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def _summed_loss(self, rows: list[Tokens]) -> Any:
        # The padding comes last, where no real token attends to it, so there is no mask.
        width = max(map(_size, rows))
        tokens = torch.tensor([(prompt + reply + [0] * width)[:width] for prompt, reply in rows], device=self.device)
        in_reply = [[0 <= place - len(prompt) < len(reply) for place in range(1, width)] for prompt, reply in rows]
        scored, model = torch.tensor(in_reply, device=self.device), self._model.get_base_model()
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._dtype is torch.bfloat16),
            peft.helpers.disable_input_dtype_casting(self._model),
        ):
            states = model.model(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state
            logits = model.lm_head(states[scored])  # In a small model, a fifth of the work is this layer's.
        return torch.nn.functional.cross_entropy(logits.float(), tokens[:, 1:][scored], reduction="sum")

    def save(self) -> None:
        state = {"adapter": self._adapter(), "optimizer": self._optimizer.state_dict(), "losses": self.losses}
        with drafting(self._state, self._state.with_suffix(".draft")) as draft, draft.open("wb") as file:
            torch.save(state, file)

    def merge_into(self, folder: Path) -> None:
        """In full precision, as bfloat16 would round away much of what was learnt."""
        folder.mkdir(exist_ok=True)
        model = self._model.to("cpu", torch.float32).merge_and_unload()
        safetensors.torch.save_file(
            {name: weights.detach().contiguous() for name, weights in model.named_parameters()},
            folder / "model.safetensors",
        )
        for file in (*self._base.glob("*.json"), *self._base.glob("*.jinja")):
            shutil.copyfile(file, folder / file.name)

    def _adapter(self) -> dict[str, Any]:
        return peft.get_peft_model_state_dict(self._model, save_embedding_layers=False)


def _passes(batch: list[Tokens]) -> Iterator[list[Tokens]]:
    """The sorted batch in parts that fit in memory, with a long row apart so that the rest are not padded to it."""
    rows: list[Tokens] = []
    for row in batch:
        padded = _size(row) * (len(rows) + 1)
        if rows and (padded > _TOKENS_A_PASS or padded - sum(map(_size, [*rows, row])) > _MOST_PADDING):
            yield rows
            rows = []
        rows.append(row)
    yield rows


def _size(row: Tokens) -> int:
    return len(row[0]) + len(row[1])


def _is_fast_in_bfloat16(device: Any) -> bool:
    """Without instructions for it, it is emulated and many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    with suppress(OSError):
        return device.type == "cpu" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False
