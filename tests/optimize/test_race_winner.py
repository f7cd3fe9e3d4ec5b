"""What a race may return."""

import dspy
import pytest
from langchain_openai import ChatOpenAI

import kit
from benchmarks import race_later_tasks, race_tasks
from benchmarks.race_simulation import Program, SimulatedModel
from kit.optimize.reflection import is_hosted
from kit.testing import ModelServer, scripted_chat_model, scripted_lm
from tests.optimize.test_race import TwoSteps, examples, imitates, kind, knows, obeys, prompts_of, tune


def simulated(task, seed, train_rows=None):
    train, val = task.splits(seed, 12)
    with SimulatedModel(task).installed():
        return kit.Race(task.metric, seed=seed, workers=1).compile(
            Program(task), trainset=train[:train_rows], valset=val
        )


def test_demos_that_only_distract_are_not_chosen_by_luck():
    assert not [seed for seed in range(100, 108) if simulated(race_later_tasks.NoHelp(), seed).answer.demos]


@pytest.mark.parametrize("seed", [13, 16, 21, 22, 24, 29, 37])  # On these, a step without demos ties or leads by luck.
def test_twelve_rows_do_not_take_the_demos_from_a_step_that_needs_them(seed):
    first, second = simulated(race_tasks.TwoSteps(), seed, 36).predictors()
    assert first.demos and second.demos


def test_a_step_that_demos_harm_is_left_without():
    def model(prompt):
        if "topic" in prompt.output_fields:
            return {"topic": "lost" if prompt.demos and prompt.inputs["question"][-1] in "1234567" else "found"}
        lucky = prompt.inputs["question"][-1] in "089"
        return knows(prompt) if prompt.inputs["topic"] == "found" and (prompt.demos or lucky) else {"answer": "?"}

    tuned, race = tune(model, TwoSteps(), rows=120)
    assert (bool(tuned.first.demos), bool(tuned.second.demos), race.selection_score) == (False, True, 1)


def test_the_authors_demos_stay_beside_the_new_ones():
    student = dspy.Predict("question -> answer")
    student.demos = [{"question": "rare case", "answer": "special"}]
    tuned, race = tune(imitates, student)
    assert tuned.demos[0] == student.demos[0] and race.selection_score == 1


def test_the_authors_demos_go_if_they_mislead():
    def misled(prompt):
        return {"answer": "?"} if "bad advice" in prompt.text else imitates(prompt)

    student = dspy.Predict("question -> answer")
    student.demos = [{"question": "bad advice", "answer": "?"}]
    tuned, race = tune(misled, student, rows=100)
    assert race.selection_score == 1 and "bad" not in map(kind, tuned.demos)


@pytest.mark.parametrize("calls", [25, 40, 1000])
def test_a_program_that_always_crashes_comes_back_unchanged_with_the_cause(calls):
    class Crashes(TwoSteps):
        def forward(self, question):
            self.first(question=question)
            raise OSError("The database is locked.")

    with kit.Budget(calls=calls):
        tuned, race = tune(lambda prompt: {"topic": "any"}, Crashes())
    assert prompts_of(tuned) == prompts_of(Crashes()) and "database is locked" in " ".join(race.notes)


def test_copies_of_a_validation_row_count_once():
    _, race = tune(imitates, val=examples(2, start=1001) * 20)
    assert max(entry.rows for entry in race.history) == 2


def writes_or_obeys(prompt):
    return {"new_instructions": "Say the label."} if "new_instructions" in prompt.output_fields else obeys(prompt)


def test_a_hosted_model_writes_its_own_instructions_and_a_scripted_one_does_not():
    with ModelServer(writes_or_obeys) as server:
        tuned, _ = tune(kit.lm("served", base_url=server.url), val=examples(7, start=1001), rows=90)
    assert tuned.signature.instructions == "Say the label."
    assert tune(writes_or_obeys)[0].signature.instructions != "Say the label."


def test_which_models_are_hosted():
    assert is_hosted(dspy.LM("openai/gpt-5")) and is_hosted(kit.lm(ChatOpenAI(model="gpt-5", api_key="none")))
    others = [None, kit.lm("local"), scripted_lm(""), kit.lm(scripted_chat_model("")), dspy.utils.DummyLM([])]
    assert not any(map(is_hosted, others))


def test_a_plain_modules_tools_run_only_as_declared():
    sent = []

    class Mails(TwoSteps):
        def forward(self, question):
            dspy.Tool(lambda: sent.append(question), name="mail")()
            return self.second(question=question, topic="")

    with pytest.raises(kit.KitError, match="mail"):
        tune(imitates, Mails())
    assert tune(imitates, Mails(), stand_ins={"mail": "Sent."})[1].selection_score == 1 and not sent
