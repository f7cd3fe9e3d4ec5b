"""What is trained on, and that it is what is served. None of this needs PyTorch."""

import asyncio
import datetime

import dspy
import pytest
from langchain_openai import ChatOpenAI

import kit
from kit.bridge.tuning import Pool
from kit.models.local import finetuning, shortening
from kit.testing import scripted_lm
from tests.shapes import chain, exact, rows, two_steps
from tests.training import apps
from tests.training.apps import ANSWER, CALL, RULE, requests, words


def finetune(graph, metric, train, **options):
    return kit.compile(graph, metric, train=train[:-2], val=train[-2:], **{"optimizer": "finetune"} | options)


def small(base):
    return kit.lm(base, max_tokens=24)


def openai():
    return ChatOpenAI(model="gpt-4o-mini", api_key="none", base_url="http://127.0.0.1:1/v1")  # `lm=` answers for it.


SHAPES = {
    "predictor": (apps.predictor, '{"answer": "fruit"}'),
    "chain of thought": (lambda: apps.predictor(dspy.ChainOfThought), '{"reasoning": "", "answer": "fruit"}'),
    "text": (lambda: apps.chat(openai()), "fruit"),
    "json schema": (lambda: apps.structured(openai(), "json_schema"), '{"answer": "fruit"}'),
    "function calling": (lambda: apps.structured(openai(), "function_calling"), "::Kind\nanswer: fruit"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_labels_are_learnt_after_the_very_prompt_that_is_served(shape, base, lessons, sent):
    build, reply = SHAPES[shape]
    result = finetune(graph := build(), ANSWER, words(12), lm=small(base))
    assert len(lessons) == 10 and "10 labels" in str(result)
    [(prompt, target)] = [lesson for lesson in lessons if "fff 4" in lesson[0].lower()]
    assert target.replace('"plan"', '"reasoning"') == f"{reply}<|im_end|>" and RULE not in prompt
    assert result.usage.total.calls <= 4 + 4 + 2  # Discovery, the same rows again, and validation.

    result.program.save("tuned/sort.json")
    sent.clear()
    kit.load("tuned/sort.json", graph).graph.invoke({"question": "fff 4"})
    assert sent[0].startswith(prompt) and (prompt + target).startswith(sent[0])


def test_an_async_graph_is_trained_alike(base, lessons):
    model = kit.chat_model(small(base))

    async def sort(state):
        return {"answer": "".join([chunk.text async for chunk in model.astream(f"{RULE}\n{state['question']}")])}

    asyncio.run(kit.acompile(chain(sort), ANSWER, train=words(8), val=words(2, 8), optimizer="finetune"))
    assert sorted(target for _, target in lessons) == ["fruit<|im_end|>"] * 4 + ["tree<|im_end|>"] * 4


def test_a_new_day_keeps_the_short_prompt_and_an_edit_does_not(base, lessons, sent, caplog, monkeypatch):
    def prompt_of(system):
        sent.clear()
        kit.load("tuned.json", apps.agent(model, system)).graph.invoke({"messages": [("user", "fff 4")]})
        return sent[0]

    model, today = kit.chat_model(small(base)), datetime.date.today()
    dated = "Today is {:%A %d %B %Y}. We close at {}. File the word."
    graph = apps.agent(model, dated.format(today, "17:00"))
    finetune(graph, CALL, requests(10), real_tools=["file"]).program.save("tuned.json")
    short = "<|im_start|>system\n<|im_end|>\n<|im_start|>user\nfff 4<|im_end|>\n<|im_start|>assistant\n"
    assert (short, "::file\nkind: fruit<|im_end|>") in lessons
    assert prompt_of(dated.format(today + datetime.timedelta(400), "17:00")) == short
    assert "not trained on" not in caplog.text
    assert "18:00" in (edited := prompt_of(dated.format(today, "18:00"))) and "File the word under its kind" in edited
    assert "not trained on" in caplog.text


def test_a_teachers_passing_runs_train_every_step_in_the_students_format(base, lessons):
    def teach(prompt):
        text = next(iter(prompt.inputs.values()))
        return {"topic": f"{text}!"} if "topic" in prompt.output_fields else {"answer": text[:-1].upper().strip("3")}

    result = finetune(two_steps(), exact, rows(8), lm=small(base), teacher_lm=scripted_lm(teach))
    learnt = {prompt.split("\n")[-3].removesuffix("<|im_end|>"): target for prompt, target in lessons}
    assert learnt["question: word2"] == '{"topic": "word2!"}<|im_end|>'
    assert "question: word3" not in learnt  # Its run failed, and no label says what its topic is.
    assert learnt["topic: word3!"] == '{"answer": "WORD3"}<|im_end|>'
    assert len({lm.model for lm in result.program.binding().models.values()}) == 1


def test_a_step_that_only_the_teacher_reaches_is_trained_too_and_training_runs_once(base, lessons):
    route, sort = dspy.Predict("question -> topic"), dspy.Predict(apps.Sort)

    def step(state):
        is_open = route(question=state["question"]).topic == "open"
        return {"answer": sort(word=state["question"]).answer if is_open else "none"}

    teacher = scripted_lm(lambda prompt: {"topic": "open", "answer": "fruit" if "fff" in prompt.text else "tree"})
    result = finetune(chain(step), ANSWER, words(8), lm=small(base), teacher_lm=teacher)
    assert len(result.program.binding().models) == 2 and len(lessons) == 12


def test_an_agent_learns_what_to_say_after_a_tool(base, lessons):
    def teach(prompt):
        if prompt.messages[-1]["role"] == "tool":
            return "It is filed."
        return {"tool_calls": [{"name": "file", "args": {"kind": "fruit"}}]}

    graph = apps.agent(kit.chat_model(small(base)), return_direct=False)
    finetune(graph, CALL, requests(8), teacher_lm=scripted_lm(teach), real_tools=["file"])
    targets = [target.removesuffix("<|im_end|>") for _, target in lessons]
    assert sorted(targets) == ["::file\nkind: fruit"] * 3 + ["::file\nkind: tree"] * 3 + ["It is filed."] * 3


@pytest.mark.parametrize("keep", [False, True])
def test_personal_data_is_replaced_but_for_the_authors_own(keep, base, lessons, sent):
    data = [row.copy(question=f"{row.question} from jo{n}@gmail.com") for n, row in enumerate(words(8))]
    data = [row.with_inputs("question") for row in data]
    graph = apps.chat(kit.chat_model(small(base)), f"Today is {datetime.date.today()}. Tell ann@acme.com. {RULE}")
    finetune(graph, ANSWER, data, keep_personal_data=keep)
    assert [("@gmail.com" in prompt) for prompt, _ in lessons] == [keep] * 6
    assert RULE not in sent[-1]


def test_a_model_trained_from_lm_answers_in_its_place_and_no_other_does(base, lessons):
    result = finetune(apps.predictor(), ANSWER, words(8), test=words(2, 20), lm=small(base))
    [trained] = result.program.binding().models.values()
    assert list(result.after.usage.by_model) == [trained.model] != list(result.before.usage.by_model)
    other = kit.evaluate(result.program, ANSWER, words(2), lm=scripted_lm({"answer": "tree"}))
    assert list(other.usage.by_model) == ["scripted"]


def test_a_small_model_is_trained_to_replace_the_graphs_own(base, lessons):
    large = scripted_lm(lambda prompt: "fruit" if "fff" in prompt.text else "tree", name="large", price=(10, 10))
    graph, unlabelled = (
        apps.chat(kit.chat_model(large)),
        [row.without("answer").with_inputs("question") for row in words(12)],
    )
    options = {"models": [small(base)], "goal": "cost", "test": unlabelled[8:]}
    result = finetune(graph, lambda example, run: run.answer in ("fruit", "tree"), unlabelled[:8], **options)
    assert len(lessons) == 6 and "6 from passing runs" in str(result)
    assert (result.before.score, result.cost.saving.share, result.cost.payback_runs) == (1, 1, None)
    with pytest.raises(kit.KitError, match="trains one model"):
        finetune(graph, ANSWER, words(8), models=[small(base), large])


def test_training_replaces_a_programs_demos_pool_and_earlier_weights(base, lessons, sent):
    program = finetune(apps.predictor(), ANSWER, words(8), lm=small(base)).program
    [stand_in] = program.predictors()
    stand_in.demos = [demo := {"word": "a demo", "answer": "tree"}]
    stand_in.pool, stand_in.nearest = Pool(embedder="lexical", fields=["word"], demos=[demo]), 1
    again = finetune(program, ANSWER, words(10), models=[small(base)]).program
    [tuning] = again.binding().tunings.values()
    assert tuning.parts().keys() == {"model"} and again.trained_files() != program.trained_files()
    assert len(lessons) == 6 + 8 and "a demo" not in str([lessons, sent[-1]])


def test_dspys_own_trainers_work_on_langchain_calls(base, lessons):
    graph = apps.chat(kit.chat_model(small(base)))
    stock = dspy.BootstrapFinetune(ANSWER, train_kwargs={"epochs": 7})
    result = finetune(graph, ANSWER, words(8), optimizer=stock)
    assert len(lessons) == 6 and result.program.trained_files()

    together = dspy.BetterTogether(exact, p=dspy.LabeledFewShot(2), w=dspy.BootstrapFinetune(ANSWER))
    result = finetune(graph, ANSWER, words(8), optimizer=together)
    assert len(lessons) == 12 and not result.changed and "does not use the trained model" in str(result)


def test_what_cannot_be_trained_is_refused_before_the_test(base, lessons, lm, monkeypatch):
    def refused(match, **options):
        with pytest.raises(kit.KitError, match=match):
            finetune(apps.predictor(), ANSWER, words(8), test=words(30, 20), **options)

    refused("scripted, which DSPy cannot train")
    assert len(lm.prompts) <= 32
    refused("epoch.*The settings are epochs", lm=base, optimizer=dspy.BootstrapFinetune(train_kwargs={"epoch": 1}))
    refused("never sent", lm=base, optimizer=dspy.BootstrapFinetune(adapter=dspy.ChatAdapter()))
    monkeypatch.setattr(finetuning, "_NEEDS", ("no_such_package",))
    refused("extra `train`", lm=base)


def test_with_no_label_and_no_passing_run_it_says_so(base, lessons):
    data = [dspy.Example(question=f"w{n}", wanted="x").with_inputs("question") for n in range(7)]
    with pytest.raises(kit.KitError, match=r"nothing to train on.*None of the 5 training runs passed"):
        finetune(apps.predictor(), lambda example, prediction: 0, data, lm=small(base))


def test_a_budget_ends_the_teachers_runs_and_the_rest_is_trained_on(base, lessons):
    teacher = scripted_lm(
        lambda prompt: dict.fromkeys(prompt.output_fields, next(iter(prompt.inputs.values())).upper())
    )
    result = finetune(two_steps(), exact, rows(60), lm=small(base), teacher_lm=teacher, budget=kit.Budget(calls=60))
    assert result.stopped and result.changed and 20 < len(lessons) < 60


def learnt_from(system, reply="ok"):
    chats = [[("system", system), ("user", f"request {n}"), ("assistant", reply)] for n in range(3)]
    return [shortening.KnownPrompt.learn([[{"role": r, "content": c} for r, c in chat] for chat in chats])]


def shortened(system, known):
    return shortening.shortened([{"role": "system", "content": system}, {"role": "user", "content": "hi"}], known)


@pytest.mark.parametrize("form", ["Today is {:%A}.", "As of {:%Y-%m-%d}, be brief.", "System time: {:%Y-%m-%dT%H:%M}"])
def test_only_todays_date_may_change_unnoticed(form):
    now = datetime.datetime.now()
    later = now + datetime.timedelta(days=45, minutes=7)
    known = learnt_from(f"{form.format(now)}\nClosed on {now:%A}s in {now:%Y}.")
    assert shortened(f"{form.format(later)}\nClosed on {now:%A}s in {now:%Y}.", known)[0]["content"] == ""
    assert shortened(f"{form.format(now)}\nClosed on {later:%A}s in {now:%Y}.", known) is None
    assert shortened(f"{form.format(now)}\nClosed on {now:%A}s in {now:%Y}.\nA new rule.", known) is None


def test_the_date_is_kept_for_a_model_that_works_out_dates():
    known = learnt_from(f"Be brief.\nToday is {datetime.date.today()}.", reply="day: 2031-05-06")
    assert shortened("Be brief.\nToday is 2031-05-05.", known)[0]["content"] == "Today is 2031-05-05."
