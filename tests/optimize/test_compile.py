import json

import dspy
import pytest
from dspy import lm15
from langgraph.graph import START, StateGraph

import kit
from kit.testing import scripted_lm
from tests.shapes import State, chain, exact, learner, learner_lm, rows, two_steps

SPLITS = {"train": rows(12), "val": rows(9, 100), "test": rows(24, 200)}


def advisor(prompt):
    """Stands in for a model that writes instructions."""
    advice = {"second:topic->answer": "SHOUT"}
    fields = {name: advice if name == "module_advice" else "SHOUT" for name in prompt.output_fields}
    return fields or "```\nSHOUT\n```"


def stock(name):
    writer = scripted_lm(advisor)
    return {
        "labeled": lambda: dspy.LabeledFewShot(),
        "bootstrap": lambda: dspy.BootstrapFewShot(exact),
        "random-search": lambda: dspy.BootstrapFewShotWithRandomSearch(exact, num_candidate_programs=1),
        "mipro": lambda: dspy.MIPROv2(exact, prompt_model=writer),
        "gepa": lambda: dspy.GEPA(lambda e, p, *rest: exact(e, p), max_metric_calls=50, reflection_lm=writer),
        "simba": lambda: dspy.SIMBA(metric=exact, bsize=6, max_steps=4, num_candidates=3, prompt_model=writer),
    }[name]()


@pytest.mark.parametrize("name", ["labeled", "bootstrap", "random-search", "mipro", "gepa", "simba"])
def test_a_stock_optimizer_changes_the_prompts_that_reach_the_model(name, lm):
    graph = two_steps(checkpointer=kit.checkpointer("threads.db"))
    train = [row.copy(topic=row.question) for row in rows(6)] if name == "labeled" else rows(6)
    tuned = stock(name).compile(kit.GraphProgram(graph).discover(train), trainset=train)
    thread = {"configurable": {"thread_id": "t"}}
    assert tuned.graph.invoke({"question": "new"}, thread)["answer"] == "NEW"
    assert lm.prompts[-1].demos or "SHOUT" in lm.prompts[-1].instructions
    assert graph.invoke({"question": "new"}, thread)["answer"] == "new"


@pytest.mark.parametrize("name", ["race", "bootstrap", "gepa", "simba"])
def test_compile_reports_the_paired_gain_and_its_price(name, lm):
    writer = {"reflection_lm": scripted_lm(advisor)} if name in ("gepa", "simba") else {}
    splits = SPLITS | {"train": rows(4)} if name == "simba" else SPLITS
    result = kit.compile(two_steps(), exact, **splits, optimizer=name, budget=kit.Budget(calls=600), **writer)
    assert (result.before.score, result.after.score) == (pytest.approx(1 / 3), 1)
    assert result.comparison.verdict == "better" and result.usage.calls >= len(lm.prompts)
    assert result.after.per_row["tokens"] != result.before.per_row["tokens"]
    assert [line.name for line in result.predictors] == ["first:question->topic", "second:topic->answer"]
    assert json.loads(json.dumps(result.to_dict()))["comparison"]["verdict"] == "better"


def test_middle_steps_get_demos_from_final_labels_alone(lm):
    result = kit.compile(two_steps(), exact, **SPLITS, optimizer="bootstrap")
    first, second = (site.tuning for site in result.program.saved().call_sites)
    assert first.demos == [{"question": f"word{n}", "topic": f"word{n}"} for n in (0, 3, 6, 9)]
    assert second.demos[0] == {"topic": "word0", "answer": "WORD0"}
    assert "first:question->topic: 3" in str(result) and "4 demos, changed" in str(result)


def test_gepa_gives_nodes_with_equal_signatures_their_own_examples_and_feedback(lm):
    first = kit.node(dspy.Predict("question -> answer"), outputs={"answer": "topic"})
    second = kit.node(dspy.Predict("question -> answer"), inputs={"question": "topic"})
    graph = chain(("a", first), ("tag", lambda state: {"topic": f"second-{state['topic']}"}), ("b", second))
    writer = scripted_lm(lambda prompt: dict.fromkeys(prompt.output_fields, "Try harder.") or "```\nTry harder.\n```")
    checks = {"a": lambda example, step: False}
    kit.compile(
        graph, exact, **SPLITS, optimizer="gepa", reflection_lm=writer, checks=checks, budget=kit.Budget(calls=260)
    )
    about_a = [prompt.text for prompt in writer.prompts if "step 'a'" in prompt.text]
    about_b = [prompt.text for prompt in writer.prompts if "step 'b'" in prompt.text]
    assert about_a and all("first step to go wrong." in text and "step 'b'" not in text for text in about_a)
    assert about_b and all("was 'a', not this one" in text for text in about_b)


def test_shared_rows_are_refused_before_any_call(lm):
    shouted = [dspy.Example(question=" WORD3 ", answer="x").with_inputs("question")]
    with pytest.raises(kit.KitError, match=r"train and test share 1.*word3"):
        kit.compile(two_steps(), exact, train=rows(5), test=shouted)
    assert not lm.prompts


def test_without_val_and_test_only_an_optimistic_score_is_claimed(lm):
    class Spy:
        def compile(self, student, *, trainset, valset):
            self.seen = {row.question for row in trainset}, {row.question for row in valset}
            return student

    result = kit.compile(two_steps(), exact, train=rows(10) * 2, optimizer=(spy := Spy()))
    assert len(spy.seen[0]) == len(spy.seen[1]) == 5 and not spy.seen[0] & spy.seen[1]
    assert result.comparison is None and "optimistic" in str(result) and "unchanged" in str(result)


@pytest.mark.parametrize("optimizer", ["race", "bootstrap"])
def test_a_low_graded_score_is_no_pass(optimizer, lm):
    def graded(example, prediction, trace=None):
        return dspy.Prediction(score=0.1, feedback="Too vague.")

    result = kit.compile(two_steps(), graded, **SPLITS, optimizer=optimizer)
    assert not result.changed and result.after is result.before
    assert "Too vague." in str(result) and "unchanged" in str(result)


@pytest.mark.parametrize("optimizer", ["race", "bootstrap"])
def test_a_teacher_bootstraps_what_the_student_cannot(optimizer, lm):
    hard = {name: [row for row in split if int(row.question[4:]) % 3] for name, split in SPLITS.items()}
    teacher = scripted_lm(
        lambda prompt: {"topic": prompt.inputs.get("question"), "answer": prompt.inputs.get("topic", "").upper()}
    )
    result = kit.compile(two_steps(), exact, **hard, optimizer=optimizer, teacher_lm=teacher)
    assert (result.before.score, result.after.score) == (0, 1)
    assert not any("word20" in prompt.text for prompt in teacher.prompts)


@pytest.mark.parametrize("optimizer", ["race", "random-search"])
@pytest.mark.parametrize("cap", [{"calls": 190}, {"tokens": 45_000}])
def test_a_budget_holds_back_the_test_and_returns_the_best_so_far(optimizer, cap, lm):
    result = kit.compile(two_steps(), exact, **SPLITS, optimizer=optimizer, workers=2, budget=kit.Budget(**cap))
    [(name, limit)] = cap.items()
    assert result.complete and result.after.score == 1 and getattr(result.usage, name) <= limit
    assert optimizer == "race" or "stopped early" in result.stopped


@pytest.mark.parametrize("optimizer", ["race", "random-search"])
def test_after_an_outage_a_rerun_reaches_the_same_program_and_repeats_nothing(optimizer, quick_retries):
    answered = []
    outage_after = None

    def flaky(prompt):
        if outage_after is not None and len(answered) >= outage_after:
            raise lm15.ServerError("down")
        answered.append(prompt.text)
        return learner(prompt)

    def run(name):
        with dspy.context(lm=scripted_lm(flaky, name=name, cache=True)):
            return kit.compile(two_steps(), exact, **SPLITS | {"val": rows(3, 100)}, optimizer=optimizer, workers=3)

    whole = run("steady")
    answered.clear()
    outage_after = 66
    with pytest.raises(kit.KitError, match="unavailable"):
        run("flaky")
    outage_after = None
    assert run("flaky").program.saved().call_sites == whole.program.saved().call_sites
    assert len(answered) == len(set(answered)) == whole.usage.calls


def test_a_branch_that_tuning_opens_is_tuned_too(lm):
    builder = StateGraph(State).add_edge(START, "a").add_node("a", kit.node(dspy.Predict("question -> answer")))
    builder.add_node("b", kit.node(dspy.Predict("answer -> topic")))
    graph = builder.add_conditional_edges("a", lambda state: "b" if state["answer"].isupper() else "__end__").compile()
    hard = {name: [row for row in split if int(row.question[4:]) % 3] for name, split in SPLITS.items()}
    result = kit.compile(graph, exact, **hard, optimizer="bootstrap")
    assert [(line.name, line.changed) for line in result.predictors] == [
        ("a:question->answer", True),
        ("b:answer->topic", True),
    ]


def test_the_estimate_comes_before_the_search_and_can_call_it_off():
    def decline(estimate):
        assert estimate.to_dict()["calls"] > 100 and "$" in str(estimate)
        raise InterruptedError

    with dspy.context(lm=(model := learner_lm(price=(1, 1)))), pytest.raises(InterruptedError):
        kit.compile(two_steps(), exact, **SPLITS, on_estimate=decline)
    assert len(model.prompts) == 8


def test_a_plain_module_compiles_too(lm):
    result = kit.compile(dspy.ChainOfThought("question -> answer"), exact, **SPLITS)
    assert result.after.score == 1 and result.program(question="new").answer == "NEW"


def test_a_node_that_calls_a_model_directly_is_named(lm):
    greeter = scripted_lm("Hello.")
    graph = chain(("a", kit.node(dspy.Predict("question -> answer"))), ("greet", lambda state: greeter("Hi") and {}))
    result = kit.compile(graph, exact, train=rows(4), optimizer="labeled")
    assert result.notes == ["The model calls of greet go through no predictor or chat model, so they were not tuned."]


def test_a_budget_block_around_a_compile_also_holds_back_the_test(lm):
    with kit.Budget(calls=190):
        result = kit.compile(two_steps(), exact, **SPLITS, optimizer="random-search", workers=1)
    assert result.complete and result.stopped and result.after.score == 1
