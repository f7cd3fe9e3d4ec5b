import copy
import pickle

import dspy
import numpy
import pytest

import kit
from kit.errors import Halt
from kit.evaluation.metric import Grade, MetricError, Score, UnsetField, for_optimizer, grade
from kit.testing import scripted_lm

EXAMPLE = dspy.Example(question="q", answer="red apple").with_inputs("question")
PREDICTION = dspy.Prediction(answer="apple")


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (True, Grade(1.0)),
        (numpy.bool_(False), Grade(0.0)),
        (numpy.float32(0.5), Grade(0.5)),
        (1 + 1e-12, Grade(1.0)),
        (dspy.Prediction(score=0.5, feedback="half"), Grade(0.5, {}, "half")),
        ({"score": 1, "short": False, "words": 40}, Grade(1.0, {"short": 0.0})),
        ({"a": 1, "b": 0, "feedback": "b failed"}, Grade(0.5, {"a": 1.0, "b": 0.0}, "b failed")),
    ],
)
def test_every_kind_of_result_is_read(returned, expected):
    assert grade(lambda example, prediction: returned, EXAMPLE, PREDICTION) == expected


@pytest.mark.parametrize("returned", [None, "yes", 87, -0.1, float("nan"), {}, [1], {"score": None}, {"a": 3}])
def test_what_is_not_a_score_is_refused(returned):
    with pytest.raises(MetricError, match="from 0 to 1"):
        grade(lambda example, prediction: returned, EXAMPLE, PREDICTION)


def test_a_metric_gets_the_arguments_that_it_takes():
    def five(gold, pred, a, b, c):
        return (a, b, c) == ("trace", "name", "step")

    async def waits(gold, pred):
        return True

    class Module(dspy.Module):
        def forward(self, gold, pred, trace=None):
            return trace == "trace"

    assert grade(five, EXAMPLE, PREDICTION, "trace", "name", "step").score == 1
    for metric in (
        waits,
        Module(),
        lambda gold, pred, t=None: t == "trace",
        lambda gold, pred, *, trace: trace == "trace",
        lambda gold, pred, cutoff=0.5: cutoff == 0.5,
        lambda gold, pred, trace=None, frac=1.0: frac == 1.0,
    ):
        assert grade(metric, EXAMPLE, PREDICTION, "trace").score == 1


def test_named_metrics_are_parts():
    result = grade({"exact": kit.graders.exact_match(), "any": lambda e, p: True}, EXAMPLE, PREDICTION)
    assert (result.score, result.parts) == (0.5, {"exact": 0, "any": 1})
    assert "should be 'red apple'" in result.feedback


@pytest.mark.parametrize("metric", [lambda e, p: p.label, lambda e, p: p["label"]])
def test_a_field_that_the_run_did_not_set_is_told_from_a_broken_metric(metric):
    with pytest.raises(UnsetField, match="fields are: answer") as raised:
        grade(metric, EXAMPLE, PREDICTION)
    assert raised.value.field == "label"
    assert for_optimizer(metric)(EXAMPLE, PREDICTION).score == 0


@pytest.mark.parametrize("metric", [lambda e, p: e.label, lambda e, p: {}["x"], lambda e, p: p.answer.x, lambda e: 1])
def test_a_broken_metric_stops_an_optimizer(metric):
    with pytest.raises(Halt, match="The metric <lambda> raised"):
        for_optimizer(metric)(EXAMPLE, PREDICTION)


def test_a_score_survives_copying():
    score = Score.of(Grade(0.5, feedback="half"))
    assert pickle.loads(pickle.dumps(score)).grade == copy.deepcopy(score).grade == score.grade


@pytest.mark.parametrize("metric", [kit.graders.f1(), for_optimizer(lambda e, p: kit.graders.f1()(e, p))])
class TestStockOptimizers:
    @pytest.fixture(autouse=True)
    def model(self):
        def reply(prompt):
            right = prompt.inputs["question"] == "easy" or "in full" in prompt.instructions
            return {"answer": "red apple" if right else "apple"}

        with dspy.context(lm=scripted_lm(reply)):
            yield

    rows = tuple(EXAMPLE.copy(question=question) for question in ("hard", "easy", "harder"))

    def test_evaluate(self, metric):
        result = dspy.Evaluate(devset=list(self.rows), metric=metric)(dspy.Predict("question -> answer"))
        assert result.score == pytest.approx(100 * (1 + 4 / 3) / 3, abs=0.01)

    def test_bootstrap_takes_only_good_runs(self, metric):
        optimizer = dspy.BootstrapFewShot(metric, max_labeled_demos=0)
        tuned = optimizer.compile(dspy.Predict("question -> answer"), trainset=list(self.rows))
        assert [demo.question for demo in tuned.demos] == ["easy"]

    def test_simba_reads_the_score(self, metric):
        from dspy.teleprompt.simba_utils import wrap_program

        assert wrap_program(dspy.Predict("question -> answer"), metric)(EXAMPLE)["score"] == pytest.approx(2 / 3)

    def test_gepa_reflects_on_the_feedback(self, metric):
        seen = []

        def propose(candidate, reflective_dataset, components_to_update):
            seen.append(str(reflective_dataset))
            return dict.fromkeys(components_to_update, "Answer in full.")

        optimizer = dspy.GEPA(metric, max_metric_calls=12, instruction_proposer=propose, num_threads=1)
        tuned = optimizer.compile(dspy.Predict("question -> answer"), trainset=list(self.rows))
        assert "Missing words: red" in seen[0]
        assert tuned.signature.instructions == "Answer in full."
