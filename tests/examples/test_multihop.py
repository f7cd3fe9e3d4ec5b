import re

import dspy
import pytest

import kit
from evals import multihop
from evals.encyclopedia import generate
from graphs.multihop import build
from kit.testing import scripted_lm
from programs.search import Search

BOOK = generate(companies=12)
FIND = Search(lambda: BOOK.passages)


def next_name(prompt):
    pattern = r"by (\w+ \w+)" if "founder" in prompt.inputs["question"] else r"based in (\w+)"
    return re.search(pattern, prompt.inputs["context"])[1]


def echo(prompt):
    """Follow the right link, and answer with everything that was found."""
    return {"name": next_name(prompt)} if "name" in prompt.output_fields else {"answer": prompt.inputs["context"]}


def test_the_encyclopedia_is_seeded_and_no_two_questions_share_a_name():
    assert generate(12) == BOOK != generate(12, seed=1)
    names = [set(re.findall(r"[A-Z]\w+", text)) - {"It"} for text in multihop.encyclopedia.passages.values()]
    companies = [set().union(*names[start : start + 3]) for start in range(0, len(names), 3)]
    assert sum(map(len, companies)) == len(set().union(*companies))
    assert len(companies) == len(multihop.rows)


@pytest.mark.parametrize(("hops", "found"), [(1, 4), (2, 12), (3, 12)])
def test_two_kinds_need_one_hop_and_four_need_two(hops, found):
    graph, lm = build(FIND, hops=hops), scripted_lm(echo)
    with dspy.context(lm=lm):
        assert (
            sum(row["answer"] in graph.invoke({"question": row["question"]})["answer"] for row in BOOK.questions)
            == found
        )
    assert len(lm.prompts) == hops * 12


def test_best_of_passes_over_a_bad_query():
    lm = scripted_lm([{"name": "the founder"}, {"name": "Somebody"}, {"answer": "x"}])
    with dspy.context(lm=lm):
        assert build(FIND, best_of=3).invoke({"question": BOOK.questions[0]["question"]})["query"] == "Somebody"


def test_a_second_question_on_a_thread_starts_afresh():
    graph, thread = build(FIND, checkpointer=kit.checkpointer("threads.db")), {"configurable": {"thread_id": "1"}}
    with dspy.context(lm=scripted_lm(echo)):
        first, second = (graph.invoke({"question": row["question"]}, thread)["context"] for row in BOOK.questions[:2])
    assert len(second.splitlines()) == 2
    assert not set(first.splitlines()) & set(second.splitlines())


def test_a_passage_of_several_lines_is_not_found_twice():
    passages = {"Acme": "Acme makes kites.\nAcme is in Kiteville.", "Kiteville": "Kiteville, home of Acme, is windy."}
    with dspy.context(lm=scripted_lm({"name": "Acme", "answer": "windy"})):
        state = build(Search(lambda: passages)).invoke({"question": "What is Acme?"})
    assert state["context"] == "\n".join(passages.values())


@pytest.mark.parametrize("query", ["", "the", "unheard"])
def test_a_query_that_matches_nothing_finds_nothing(query):
    assert FIND(query) == []


def test_only_a_traced_run_is_held_to_good_queries():
    row = multihop.rows[0]
    right = dspy.Prediction(answer=row.answer)
    traces = [[(None, {}, dspy.Prediction(name=query))] for query in ("Ann Lee", row.question, "a b c d e f g", "")]
    assert [bool(multihop.metric(row, right, trace)) for trace in [None, *traces]] == [True, True, False, False, False]
    assert not multihop.metric(row, dspy.Prediction(answer="wrong"), traces[0])
