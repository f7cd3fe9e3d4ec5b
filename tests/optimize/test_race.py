import threading
import zlib
from typing import TypedDict

import dspy
import pytest
from langgraph.graph import START, StateGraph
from matplotlib.figure import Figure

import kit
from kit.errors import KitError
from kit.models.budget import Budget, BudgetExceeded
from kit.models.meter import meter
from kit.optimize.race import Race
from kit.testing import scripted_lm


def examples(count, labels=7, start=0):
    return [
        dspy.Example(question=f"kind{n % labels} item{n}", answer=f"label{n % labels}").with_inputs("question")
        for n in range(start, start + count)
    ]


def exact(example, prediction, trace=None):
    return example.answer == prediction.answer


def kind(fields):
    return fields["question"].split()[0]


def knows(prompt):
    return {"answer": kind(prompt.inputs).replace("kind", "label")}


def imitates(prompt):
    """Right only when a demo shows the question's kind."""
    shown = {kind(demo): demo["answer"] for demo in prompt.demos}
    return {"answer": shown.get(kind(prompt.inputs), "unsure")}


def erratic(prompt):
    """Answers both steps of TwoSteps, more often rightly with demos, and differently for every prompt."""
    right = zlib.crc32(prompt.text.encode()) % 100 < (85 if prompt.demos else 65)
    return {"topic": kind(prompt.inputs) if right else "?", "answer": knows(prompt)["answer"] if right else "unsure"}


class TwoSteps(dspy.Module):
    def __init__(self):
        self.first = dspy.Predict("question -> topic")
        self.second = dspy.Predict("question, topic -> answer")

    def forward(self, question):
        return self.second(question=question, topic=self.first(question=question).topic)


def tune(model, student=None, *, metric=exact, train=None, val=None, **options):
    lm = model if isinstance(model, dspy.BaseLM) else scripted_lm(model)
    race = Race(metric, **{"rows": 50, "workers": 1, **options})
    with dspy.context(lm=lm):
        tuned = race.compile(
            student or dspy.Predict("question -> answer"),
            trainset=train or examples(28),
            valset=val or examples(14, start=1001),
        )
    return tuned, race


def prompts_of(program):
    return [(p.signature.instructions, [demo.toDict() for demo in p.demos]) for p in program.predictors()]


def test_covers_every_label_with_the_cheapest_prompt_that_does():
    student = dspy.Predict("question -> answer")
    tuned, race = tune(imitates, student)
    assert sorted(demo.answer for demo in tuned.demos) == [f"label{n}" for n in range(7)]
    assert race.selection_score == 1
    assert student.demos == []


def test_covers_seventy_seven_labels():
    tuned, _ = tune(imitates, train=examples(154, 77), val=examples(77, 77, start=1001))
    assert len({demo.answer for demo in tuned.demos}) == 77


def test_a_small_prompt_wins_when_long_ones_overflow():
    def cramped(prompt):
        if len(prompt.demos) > 5:
            raise dspy.lm15.ContextLengthError("too long")
        return knows(prompt) if prompt.demos else {"answer": "unsure"}

    tuned, race = tune(cramped, train=examples(80, 40), val=examples(40, 40, start=1001), rows=80)
    assert (len(tuned.demos), race.selection_score) == (4, 1)


def test_the_uncompiled_program_wins_a_tie_and_keeps_its_own_demos():
    student = dspy.Predict("question -> answer")
    student.demos = examples(1, start=500)
    tuned, race = tune(knows, student)
    assert tuned is not student
    assert prompts_of(tuned) == prompts_of(student)
    assert [entry.name for entry in race.history if entry.dropped is None] == ["uncompiled"]


def test_the_uncompiled_program_wins_when_demos_hurt():
    tuned, _ = tune(lambda prompt: {"answer": "lost"} if prompt.demos else knows(prompt))
    assert tuned.demos == []


def test_a_clear_race_ends_early():
    lm = scripted_lm(knows)
    tune(lm, val=examples(200, start=1001), rows=400)
    assert len(lm.prompts) < 150


def test_a_gain_on_one_row_in_twenty_is_not_taken_for_a_tie():
    def model(prompt):
        return (
            knows(prompt) if prompt.demos or not prompt.inputs["question"].endswith(("15", "35")) else {"answer": "?"}
        )

    val = [example for start in range(1000, 4000, 1000) for example in examples(40, start=start)]
    assert all(tune(model, val=val, rows=240, seed=seed)[0].demos for seed in range(3))


def test_the_same_program_whatever_the_workers_or_the_cache():
    lm = scripted_lm(erratic, cache=True)
    first, cold = tune(lm, TwoSteps(), workers=1, rows=100)
    paid = len(lm.prompts)
    again, warm = tune(lm, TwoSteps(), workers=8, rows=100)
    assert len(lm.prompts) == paid
    uncached, _ = tune(erratic, TwoSteps(), workers=3, rows=100)
    assert prompts_of(first) == prompts_of(again) == prompts_of(uncached)
    assert cold.history == warm.history
    assert paid <= 2 * 100 * 1.2
    assert any(entry.name.split()[-1] != "uncompiled" and ": " in entry.name for entry in cold.history)


def test_a_budget_returns_the_best_so_far_and_a_rerun_pays_only_for_the_rest():
    whole = scripted_lm(imitates)
    expected, _ = tune(whole)
    lm = scripted_lm(imitates, cache=True)
    with Budget(calls=20):
        early, race = tune(lm)
    assert isinstance(race.stopped, BudgetExceeded)
    assert len(lm.prompts) == 20
    assert len(early.demos) == 16
    assert "best candidate so far" in race.notes[-1]
    resumed, race = tune(lm)
    assert race.stopped is None
    assert prompts_of(resumed) == prompts_of(expected)
    assert len(lm.prompts) <= len(whole.prompts)


@pytest.mark.parametrize("calls", [1, 8, 14])
def test_a_budget_too_small_to_score_a_candidate_returns_the_program_unchanged(calls):
    with Budget(calls=calls):
        tuned, race = tune(imitates)
    assert tuned.demos == []
    assert "no candidate had been scored" in race.notes[-1]


def test_a_broken_metric_is_an_ordinary_error():
    with pytest.raises(KitError, match="ZeroDivisionError"):
        tune(knows, metric=lambda example, prediction: 1 / 0)


def test_each_predictor_keeps_its_model_even_in_a_program_that_resists_copying():
    student = TwoSteps()
    student.lock = threading.Lock()
    own = student.first.lm = scripted_lm(erratic)
    tuned, _ = tune(erratic, student)
    assert (tuned.first.lm, tuned.second.lm) == (own, None)
    assert own.prompts
    assert student.first.demos == student.second.demos == []


def test_predictors_that_cannot_be_copied_are_refused_rather_than_changed():
    student = TwoSteps()
    student.extra = [dspy.Predict("question -> note"), threading.Lock()]
    with pytest.raises(KitError, match=r"extra\[0\] cannot be copied"):
        tune(erratic, student)


@pytest.mark.parametrize("val", [None, examples(28), examples(14)])
def test_no_row_is_scored_by_a_prompt_that_holds_it(val):
    lm = scripted_lm(imitates)
    with dspy.context(lm=lm):
        tuned = Race(exact, rows=40).compile(dspy.Predict("question -> answer"), trainset=examples(28) * 2, valset=val)
    assert len({demo.answer for demo in tuned.demos}) == 7
    assert not any(demo["question"] == prompt.inputs["question"] for prompt in lm.prompts for demo in prompt.demos)


@pytest.mark.parametrize(
    ("student", "train", "message"),
    [
        (dspy.Module(), examples(4), "has a predictor"),
        (TwoSteps(), [], "trainset is empty"),
        (TwoSteps(), examples(1) * 3, "two different rows"),
        (TwoSteps(), [{"question": "q"}], "Row 1 of the trainset"),
        (TwoSteps(), [*examples(1), dspy.Example(question="q")], "Row 2 of the trainset"),
    ],
)
def test_bad_input_is_named(student, train, message):
    with pytest.raises(KitError, match=message):
        Race(exact).compile(student, trainset=train)


@pytest.mark.parametrize("options", [{"threshold": 0}, {"threshold": 80}, {"rows": 3}, {"rows": float("inf")}])
def test_bad_options_are_named(options):
    with pytest.raises(KitError, match=next(iter(options))):
        Race(exact, **options)


def test_two_examples_are_enough():
    with dspy.context(lm=scripted_lm(imitates)):
        tuned = Race(exact).compile(dspy.Predict("question -> answer"), trainset=examples(2, labels=1))
    assert len(tuned.demos) == 1


def obeys(prompt):
    return knows(prompt) if "Say the label" in prompt.instructions else {"answer": "unsure"}


def test_instructions_compete_and_are_written_from_training_rows_alone():
    reflector = scripted_lm({"new_instructions": "Say the label."})
    tuned, _ = tune(obeys, reflection_lm=reflector, rows=90)
    assert (tuned.signature.instructions, tuned.demos) == ("Say the label.", [])
    assert all("unsure" in prompt.text and "item100" not in prompt.text for prompt in reflector.prompts)


def test_a_predictor_can_keep_its_instructions():
    student = dspy.Predict("question -> answer")
    student.keeps_instructions = True
    reflector = scripted_lm({"new_instructions": "Say the label."})
    tuned, _ = tune(obeys, student, reflection_lm=reflector)
    assert tuned.signature.instructions == student.signature.instructions
    assert reflector.prompts == []


def test_an_unreadable_reflection_leaves_the_demos_racing():
    tuned, race = tune(imitates, reflection_lm=scripted_lm(lambda prompt: "mumble"))
    assert tuned.demos
    assert any("no usable instructions" in note for note in race.notes)


def test_the_history_has_costs_and_pictures(tmp_path):
    with meter() as spent:
        _, race = tune(scripted_lm(imitates, price=(1, 2)))
    uncompiled, first = race.history[:2]
    assert (uncompiled.name, uncompiled.score, first.score) == ("uncompiled", 0, 1)
    assert 0 < uncompiled.tokens < first.tokens
    assert 0 < sum(entry.dollars * entry.rows for entry in race.history) < spent.usage.dollars
    assert [row["name"] for row in race.history.table()] == [entry.name for entry in race.history]
    for draw, marks in ((race.history.draw_race, "patches"), (race.history.draw_costs, "collections")):
        figure = Figure()
        draw(figure)
        figure.savefig(tmp_path / "picture.png", dpi=30)
        assert len(getattr(figure.axes[0], marks)) == len(race.history)


def test_tunes_a_graph():
    class State(TypedDict):
        question: str
        answer: str

    classify = dspy.Predict("question -> answer")
    builder = StateGraph(State).add_node("classify", lambda state: {**classify(question=state["question"])})
    graph = builder.add_edge(START, "classify").compile()
    with dspy.context(lm=scripted_lm(imitates)):
        student = kit.GraphProgram(graph).discover(examples(1))
        tuned = Race(exact, rows=40).compile(student, trainset=examples(14), valset=examples(7, start=1001))
        assert tuned.graph.invoke({"question": "kind3 new"})["answer"] == "label3"
        assert graph.invoke({"question": "kind3 new"})["answer"] == "unsure"


def test_ten_times_the_validation_rows_cost_more_but_far_less_than_ten_times():
    race = kit.Race(lambda example, prediction: True)
    for val in (2, 12, 50, 200):
        assert val < race.planned_rows(100, val) < race.planned_rows(100, 10 * val) < 4 * race.planned_rows(100, val)
