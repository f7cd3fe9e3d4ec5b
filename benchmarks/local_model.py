"""The local model during a compile, beside llama.cpp's server at its defaults on the same weights and prompts.

Four candidates for two predictors take turns, as in a race. Rivals share their first demos.
"""

import random
import time
from collections.abc import Callable
from typing import Any

import dspy
from dspy.adapters.base import prompt_to_openai_messages

import kit
from kit.models.local import weights
from kit.models.local.server import thread_count
from kit.models.short import ShortAdapter

CANDIDATES, SHARED_DEMOS, OWN_DEMOS, ROUNDS = 4, 3, 2, 4
NAMES = ["Alder", "Brill", "Corva", "Dunmar", "Elstow", "Farrow", "Galen", "Harlow", "Ivers", "Joplin"]

Job = tuple[dspy.Predict, dict[str, str]]
Ask = Callable[[dspy.Predict, dict[str, str]], int]


def fact(draw: random.Random) -> dict[str, str]:
    company, founder, city = draw.sample(NAMES, 3)
    return {"text": f"{company} Works was founded by Ms {founder} in {city} Bay.", "founder": founder, "city": city}


def jobs() -> list[Job]:
    draw = random.Random(0)
    shared = [fact(draw) for _ in range(SHARED_DEMOS)]
    predictors = []
    for _ in range(CANDIDATES):
        for field in ("founder", "city"):
            predictors.append(dspy.Predict(f"text -> {field}"))
            predictors[-1].demos = shared + [fact(draw) for _ in range(OWN_DEMOS)]
    return [(predictor, {"text": fact(draw)["text"]}) for _ in range(ROUNDS) for predictor in predictors]


def through_the_kit() -> Ask:
    lm = kit.lm("local", cache=False)
    dspy.Predict("question -> ready: bool")(question="Ready?", lm=lm)

    def ask(predictor: dspy.Predict, inputs: dict[str, str]) -> int:
        predictor(**inputs, lm=lm)
        usage = lm.history[-1]["response"].usage
        return usage.input_tokens - usage.cache_read_tokens

    return ask


def through_the_stock_server() -> Ask:
    import xllamacpp

    parameters = xllamacpp.CommonParams()
    parameters.model.path = str(weights.gguf_file(weights.DEFAULT_MODEL))
    parameters.n_parallel, parameters.verbosity = -1, -1  # -1 slots is the default of llama-server
    parameters.api_keys = [random.SystemRandom().randbytes(16).hex()]
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = thread_count()
    server, adapter = xllamacpp.Server(parameters), ShortAdapter()

    def ask(predictor: dspy.Predict, inputs: dict[str, str]) -> int:
        request: dict[str, Any] = {
            "messages": prompt_to_openai_messages(adapter.format(predictor.signature, predictor.demos, inputs)),
            "json_schema": adapter.reply_schema(predictor.signature, inputs, None),
            "temperature": 0,
            "max_tokens": 256,
        }
        return server.handle_chat_completions(request)["timings"]["prompt_n"]

    return ask


def main() -> None:
    work = jobs()
    print(f"| {len(work)} calls, {thread_count()} thread(s) | Prompt tokens read | Seconds | CPU seconds |")
    print("| --- | --- | --- | --- |")
    for name, start in [('`kit.lm("local")`', through_the_kit), ("llama.cpp's defaults", through_the_stock_server)]:
        ask = start()
        wall, cpu = time.perf_counter(), time.process_time()
        read = sum(ask(predictor, inputs) for predictor, inputs in work)
        print(f"| {name} | {read:,} | {time.perf_counter() - wall:.1f} | {time.process_time() - cpu:.1f} |", flush=True)


if __name__ == "__main__":
    main()
