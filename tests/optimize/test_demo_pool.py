import random

import dspy
import pytest

import kit
from kit.errors import KitError
from kit.evaluation.rows import Row
from kit.evaluation.runner import Runner
from kit.optimize.race.bootstrapping import Bootstrapper, nothing_passed
from kit.optimize.race.demo_pool import DemoPool
from kit.optimize.race.label_balance import label_shares
from kit.testing import scripted_lm


def rows(count, **label):
    labels = label or {"answer": lambda n: f"answer{n}"}
    return [
        dspy.Example(question=f"item {n}", **{name: make(n) for name, make in labels.items()}).with_inputs("question")
        for n in range(count)
    ]


def number(fields):
    return int(next(iter(fields.values())).split()[-1])


def solves(prompt):
    return dict.fromkeys(prompt.output_fields, f"answer{number(prompt.inputs)}")


def exact(example, prediction, trace=None):
    return example.answer == prediction.answer


def filled(model, student=None, train=None, *, metric=exact, threshold=None, teacher=None, teacher_lm=None):
    student = student or dspy.Predict("question -> steps, answer")
    pool = DemoPool(student, train or rows(12), threshold, random.Random(0))
    with dspy.context(lm=model if isinstance(model, dspy.BaseLM) else scripted_lm(model)):
        Bootstrapper(pool, Runner(metric, workers=1), teacher or student, teacher_lm).fill(200, thorough=False)
    pool.fit_labelled_demos()
    return pool


@pytest.mark.parametrize(
    ("scores", "threshold", "kept"),
    [
        ([0.05, 0.4, 1], None, {1}),
        ([0.9, 1], None, {1}),
        ([0.1, 0.6, 0.7, 0.3], None, {0.6, 0.7}),
        ([0.01, 0.5], None, set()),
        ([0.1, 0.3, 0.4], 0.3, {0.3, 0.4}),
    ],
)
def test_only_good_runs_become_demos(scores, threshold, kept):
    def score(fields):
        return scores[number(fields) % len(scores)]

    pool = filled(solves, metric=lambda example, prediction: score(example), threshold=threshold)
    assert {score({"question": demo.example.question}) for demo in pool.worked["self"]} == kept


def test_the_teacher_has_labelled_demos_but_never_the_rows_own():
    def copies(prompt):
        return {
            "steps": "",
            "answer": next((d["answer"] for d in prompt.demos if number(d) == number(prompt.inputs)), "?"),
        }

    lm = scripted_lm(copies)
    assert filled(lm).passes == []
    assert len(lm.prompts[0].demos) == 11


def test_a_given_teacher_keeps_its_demos_less_the_rows_own():
    teacher = dspy.Predict("question -> steps, answer")
    teacher.demos = [row.toDict() for row in rows(2)]
    lm = scripted_lm(solves)
    filled(lm, teacher=teacher)
    assert len(teacher.demos) == 2
    assert all({number(demo) for demo in p.demos} == {0, 1} - {number(p.inputs)} for p in lm.prompts)


def test_a_teacher_of_another_shape_is_refused():
    with pytest.raises(KitError, match="teacher has no predictor named self"):
        filled(solves, teacher=dspy.ChainOfThought("question -> answer"))


def test_a_stronger_model_teaches_even_a_predictor_with_a_model_of_its_own():
    student = dspy.Predict("question -> steps, answer")
    weak = student.lm = scripted_lm({"steps": "", "answer": "?"})
    assert len(filled(weak, student, teacher_lm=scripted_lm(solves)).passes) == 12
    assert (student.lm, weak.prompts) == (weak, [])


def test_a_teacher_misled_by_incomplete_demos_tries_without_them():
    def misled(prompt):
        return {"steps": "", "answer": "?"} if "Not supplied" in prompt.text else solves(prompt)

    assert len(filled(misled).passes) == 12


def test_a_teacher_misled_by_the_form_of_the_labels_tries_without_them():
    train = rows(12, answer=lambda n: f"answer{n} or else {n}")

    def misled(prompt):
        return {"answer": "this or else that"} if prompt.demos else solves(prompt)

    pool = filled(misled, dspy.Predict("question -> answer"), train, metric=lambda gold, got: got.answer in gold.answer)
    assert len(pool.worked["self"]) == 12


def test_when_nothing_passes_the_commonest_failure_is_shown():
    def metric(example, prediction):
        return dspy.Prediction(score=0.2, feedback="Too vague." if number(example) else "Too long.")

    note = nothing_passed([run for _, run in filled(solves, metric=metric).runs])
    assert "Too vague" in note
    assert "best score was 0.2" in note


class Desks(dspy.Module):
    """Its predictors know the columns by other names, and few rows go to the second."""

    def __init__(self):
        self.usual, self.rare = dspy.Predict("text -> reply"), dspy.Predict("text -> reply")

    def forward(self, question):
        desk = self.usual if number({"question": question}) % 20 else self.rare
        return dspy.Prediction(answer=desk(text=question).reply)


def test_a_rare_branch_gets_demos_and_only_from_its_own_rows():
    train = rows(100, answer=lambda n: f"answer{n}", desk=lambda n: "usual" if n % 20 else "rare")
    pool = filled(solves, Desks(), train)
    assert len(pool.worked["rare"]) >= 3
    assert sorted(demo.example.reply for demo in pool.labelled["rare"]) == [f"answer{n}" for n in range(0, 100, 20)]
    assert len(pool.labelled["usual"]) == 95


def test_a_wrong_attempt_in_a_passing_run_is_no_demo():
    class Retries(dspy.Module):
        def __init__(self):
            self.guess = dspy.Predict("question, attempt -> answer")

        def forward(self, question):
            return [self.guess(question=question, attempt=attempt) for attempt in ("first", "second")][-1]

    pool = filled(lambda prompt: solves(prompt) if prompt.inputs["attempt"] == "second" else {"answer": "?"}, Retries())
    assert {demo.example.attempt for demo in pool.worked["guess"]} == {"second"}


@pytest.mark.parametrize("threshold", [None, 0.6])
def test_a_run_with_one_failed_part_is_no_demo_however_good_its_mean(threshold):
    parts = dict.fromkeys("abcdefghi", exact) | {"steps": lambda example, prediction: number(example) < 2}
    pool = filled(solves, metric=kit.graders.mean_of(**parts), threshold=threshold)
    assert {demo.example.question for demo in pool.worked["self"]} == {"item 0", "item 1"}
    assert {round(run.score, 1) for _, run in pool.runs} == {0.9, 1}


def test_a_site_that_makes_its_own_labelled_demos_gets_one_for_each_class():
    site = dspy.Predict("request -> reply")
    site.labelled_demo = lambda row: {"request": row.question, "reply": {"tool": number(row) % 5, "arg": row.answer}}
    site.label_of = lambda demo: str(demo["reply"]["tool"])
    pool = DemoPool(site, rows(30), None, random.Random(0))
    assert pool.labels_suffice("self") and pool.label_count("self") == 5
    assert {demo.example.reply["tool"] for demo in pool.coverage.choose(pool.labelled["self"], 5)} == set(range(5))
    wrong = [("self", {"request": "item 0"}, {"reply": {"tool": 1}})]
    shares = label_shares([Row(0, rows(1)[0], prediction=dspy.Prediction(), trace=wrong)], [], pool.site_labels)
    assert shares["self", "0"] > 1 > shares["self", "1"]
