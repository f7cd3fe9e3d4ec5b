import base64
import io
import re
import shutil

import dspy
import pytest
from PIL import Image

import kit
from evals.screen import LAYOUTS as SPLIT_LAYOUTS
from evals.screen import browser, demo, metric, sample
from graphs.screen import build
from kit.models.vision import reads_images
from kit.runtime.threads import Threads
from kit.testing import scripted_lm
from programs.browser import BROWSERS, LONGEST_SIDE, Browser, Tab
from programs.settings_site import DEFAULTS, DELETE, LAYOUTS, Account, Site

pytestmark = pytest.mark.skipif(not any(map(shutil.which, BROWSERS)), reason="needs chromium on PATH")

DARK = {"request": "Turn Dark mode on.", "wanted": {"Dark mode": True}}


def moves(*texts):
    parts = ([*text.split(":"), ""] for text in texts)
    return scripted_lm(
        [
            {"action": action, "element": name or "Save", "text": rest[0] if rest else ""}
            for action, name, *rest in parts
        ]
    )


def run(lm, inputs=DARK, **options):
    with dspy.context(lm=lm):
        return build(browser, **options).invoke(inputs)


def saved(state):
    return browser.on(state["session"], Tab.saved)


def test_a_false_claim_goes_back_to_the_model_and_only_the_server_can_confirm_one():
    state = run(lm := moves("click:Dark mode", "done", "click:Save", "done"))
    assert "Dark mode: on" in lm.prompts[1].inputs["page"] and "Unsaved" in lm.prompts[1].inputs["page"]
    assert lm.prompts[2].inputs["steps"].endswith("not done: Dark mode is saved as off")
    assert (state["status"], saved(state)) == ("done", DEFAULTS | DARK["wanted"])


def test_a_change_that_nobody_asked_for_fails_the_check():
    state = run(moves("click:Dark mode", "click:Sounds", "click:Save", "done"), max_turns=4)
    assert (state["status"], state["steps"][-1]) == ("out of turns", "not done: Sounds is saved as off")


def test_typed_text_replaces_the_old_and_stays_text():
    text = '"><b>Zoë</b>'
    state = run(moves(f"type:City:{text}", "click:Save", "done"), {"request": "Move.", "wanted": {"City": text}})
    assert state["status"] == "done"

    def reloaded(tab):
        tab.page.reload()
        return tab.page.locator("[name=City]").input_value(), tab.page.locator("b").count()

    assert browser.on(state["session"], reloaded) == (text, 0)


def test_the_policy_refuses_before_anything_happens():
    state = run(moves(f"click:{DELETE}", "type:Sounds:x", *[f"click:{DELETE}"] * 3))
    assert state["steps"][:2] == ["refused: deleting the account is not allowed", "refused: Sounds takes no text"]
    assert (state["status"], state["session"]["actions"], saved(state)) == ("stuck", [], DEFAULTS)
    assert saved(run(moves(f"click:{DELETE}"), policy=lambda *_: None, max_turns=1)) == {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_point_found_in_the_screenshot_reaches_the_control_that_is_drawn_there(layout):
    """The controls are painted, and the model finds each by its colour in the picture alone."""
    own, colours = {"layout": layout, "actions": []}, [(255, 0, 0), (0, 255, 0)]
    style = "[name=City] { background: red } [onclick*=PUT] { background: lime }"
    browser.on(own, lambda tab: tab.page.add_style_tag(content=style))

    def reply(prompt):
        encoded = re.search(r"base64,([\w+/=]+)", str(prompt.messages[-1]))[1]
        picture = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
        assert max(picture.size) <= LONGEST_SIDE and "{} x {}".format(*picture.size) in prompt.text
        if not colours:
            return {"action": "done", "x": 0, "y": 0, "text": ""}
        colour, (width, height) = colours.pop(0), picture.size
        points = [(x, y) for y in range(height) for x in range(width) if picture.getpixel((x, y)) == colour]
        x, y = (sum(axis) // len(points) for axis in zip(*points, strict=True))
        return {"action": "type" if colours else "click", "x": x, "y": y, "text": "Lima"}

    state = run(scripted_lm(reply), {"request": "Lima.", "wanted": {"City": "Lima"}, "layout": layout}, vision=True)
    assert (state["status"], state["steps"]) == ("done", ["typed Lima into City", "clicked Save"])


def test_a_point_outside_the_picture_or_on_no_control_is_refused():
    points = [{"action": "click", "x": x, "y": 2, "text": ""} for x in (-30, 2, 900)]
    steps = run(scripted_lm(points), vision=True, max_turns=3)["steps"]
    assert [step.split()[-1] for step in steps] == ["picture", "2)", "picture"]


def test_a_model_gets_a_picture_only_if_it_is_listed_as_reading_them():
    assert reads_images(dspy.LM("openai/gpt-4o-mini"))
    assert not any(map(reads_images, [dspy.LM("openai/gpt-3.5-turbo"), kit.lm("local"), scripted_lm("")]))


def test_the_page_can_reach_no_other_server():
    with Site() as other:
        other.accounts["key"] = account = Account("list")
        script = "url => fetch(url, {mode: 'no-cors'}).then(() => 'reached', () => 'blocked')"
        urls = lambda tab: [tab.page.evaluate(script, url) for url in (tab.page.url, f"{other.url}/key")]  # noqa: E731
        assert browser.on({"layout": "list", "actions": []}, urls) == ["reached", "blocked"]
        assert account.saved == DEFAULTS
        other.shutdown()


def test_a_fork_gets_the_page_as_it_was_at_its_checkpoint():
    threads = Threads(build(browser, checkpointer=kit.checkpointer("threads.db")))
    with dspy.context(lm=moves("click:Dark mode", "click:Save", "done")):
        threads.run(DARK, "t")
    before_saving = [moment for moment in threads.history("t") if moment.next == ("observe",)][1]
    with dspy.context(lm=(lm := moves("done", "click:Save", "done"))):
        assert threads.resume(threads.fork("t", before_saving.step).id).values["status"] == "done"
    assert "Dark mode: on" in lm.prompts[0].inputs["page"] and "saved as off" in lm.prompts[1].inputs["steps"]


def test_rows_run_side_by_side_on_layouts_that_no_other_split_has():
    made = sample()
    assert sorted(layout for rows in made.values() for layout in {row.layout for row in rows}) == sorted(LAYOUTS)
    assert {row.layout for row in made["test"]} == set(SPLIT_LAYOUTS["test"])

    def reply(prompt):
        name = next(name for name in DEFAULTS if name in prompt.inputs["request"])
        turn = 0 if prompt.inputs["steps"] == "none yet" else len(prompt.inputs["steps"].splitlines())
        action, element = [("click", name), ("click", "Save"), ("done", "Save")][min(turn, 2)]
        return {"action": action, "element": element, "text": ""}

    switches = [row for row in made["test"] if isinstance(*row.wanted.values(), bool)]
    rows = [*switches[:2], next(row for row in made["test"] if row not in switches)]
    report = kit.evaluate(build(browser), metric, rows, lm=scripted_lm(reply), workers=3)
    assert [row.score for row in report.rows] == [1, 1, 0]  # A click changes no text.


@pytest.mark.parametrize("wanted", [{"City": "Lima"}, {"Sounds": False}])
def test_the_labelled_turns_are_those_of_a_right_run_in_the_browser(wanted):
    turns = [demo(wanted, "cards", turn) for turn in range(3)]
    assert run(lm := scripted_lm(turns), {"request": "Do it.", "wanted": wanted, "layout": "cards"})["status"] == "done"
    assert [(each.inputs["page"], each.inputs["steps"]) for each in lm.prompts] == [
        (turn["page"], turn["steps"]) for turn in turns
    ]


@pytest.mark.parametrize("bad", [{"wanted": {"Volume": 3}}, {"wanted": {"Sounds": "no"}}, {"layout": "round"}])
def test_bad_input_is_named(bad):
    with pytest.raises(kit.KitError, match=next(iter(bad))):
        run(moves("done"), DARK | bad)


def test_a_missing_browser_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(kit.KitError, match="Install Chromium"):
        build(Browser()).invoke(DARK)
