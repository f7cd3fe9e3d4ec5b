import base64
import io
import random
from dataclasses import dataclass
from typing import Any, TypedDict

import dspy
import PIL.Image
import pytest
from langchain_core.messages import HumanMessage

import kit
from kit.optimize.media import media_in, prompt_length, with_placeholders
from kit.testing import scripted_lm
from tests.shapes import chain, exact


def png(seed=0):
    """About 30 KB, in one of six widths."""
    file = io.BytesIO()
    PIL.Image.frombytes("RGB", (100 + seed % 6, 100), random.Random(seed).randbytes(32_000)).save(file, "PNG")
    return file.getvalue()


@dataclass
class Page:
    scan: Any


class State(TypedDict):
    photo: Any
    answer: str
    copy: Any


DATA = base64.b64encode(png()).decode()
URI = f"data:image/png;base64,{DATA}"
FORMS = {
    "dspy": dspy.Image(URI),
    "pillow": PIL.Image.open(io.BytesIO(png())),
    "bytes": png(),
    "uri": f"See {URI} here",
    "nested": {"pages": [Page(dspy.Image(URI))]},
    "history": dspy.History(messages=[{"photo": dspy.Image(URI)}]),
    "openai": [HumanMessage([{"type": "image_url", "image_url": {"url": URI}}])],
    "langchain": {"type": "image", "base64": DATA, "mime_type": "image/png"},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
    "audio": dspy.Audio(data=DATA, audio_format="wav"),
    "openai audio": {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}},
    "file": dspy.File.from_bytes(png(), mime_type="application/pdf"),
}


@pytest.mark.parametrize("form", FORMS)
def test_media_cost_their_price_and_stay_out_of_the_text(form):
    found = []
    assert len(str(with_placeholders(FORMS[form], found))) < 300 and len(found) == 1
    assert 200 < prompt_length(FORMS[form]) < 3000


@pytest.mark.parametrize(
    "value",
    ["text", 3, ["a", {"type": "image"}], {"type": "file", "name": "x"}, Page("a"), dspy.Reasoning(content="So.")],
)
def test_other_values_are_left_as_they_are(value):
    assert with_placeholders(value, []) is value and prompt_length(value) == len(str(value)) and not media_in(value)


def test_a_text_file_and_a_large_image_cost_more():
    assert prompt_length(dspy.File.from_bytes(b"word " * 4000, mime_type="text/plain")) == pytest.approx(20_000, 0.01)
    assert prompt_length(PIL.Image.new("L", (1000, 750))) == pytest.approx(4000, 0.01)


def photos(count, start=0, wrap=lambda image: image):
    return [
        dspy.Example(photo=wrap(dspy.Image(png(n))), answer=f"label{n % 6}").with_inputs("photo")
        for n in range(start, start + count)
    ]


def images(prompt):
    parts = [part for message in prompt.messages if isinstance(message["content"], list) for part in message["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def test_there_is_room_for_an_image_of_every_label():
    train, val = photos(12), photos(6, 100)

    def imitates(prompt):
        """A simulated model that copies the answer of a demo whose image is as wide."""
        *shown, width = (
            PIL.Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).width for url in images(prompt)
        )
        return {"answer": prompt.demos[shown.index(width)]["answer"] if width in shown else "?"}

    with dspy.context(lm=scripted_lm(imitates)):
        race = kit.Race(exact, rows=40, workers=1)
        tuned = race.compile(dspy.Predict("photo: dspy.Image -> answer"), trainset=train, valset=val)
    assert len({demo.answer for demo in tuned.demos}) == 6 and race.selection_score == 1


@pytest.mark.parametrize("optimizer", ["race", "gepa"])
@pytest.mark.parametrize(("kind", "wrap"), [("dspy.Image", lambda image: image), ("list[dspy.Image]", lambda i: [i])])
def test_the_reflection_model_gets_images_as_images(optimizer, kind, wrap):
    look = kit.node(dspy.Predict(f"photo: {kind} -> answer"))
    graph = chain(("look", look), ("keep", lambda state: {"copy": state["photo"]}), state=State)
    writer, train = scripted_lm({"new_instructions": "Look closely."}), photos(3, wrap=wrap)
    with dspy.context(lm=scripted_lm({"answer": "?"})):
        options = {"optimizer": optimizer, "reflection_lm": writer, "budget": kit.Budget(calls=30), "workers": 1}
        kit.compile(graph, exact, train=train, val=photos(2, 100, wrap), **options)
    assert set(images(writer.prompts[0])) == {media_in(row)[0].url for row in train}
    assert "[image 1]" in writer.prompts[0].text and len(writer.prompts[0].text) < 4000


def test_a_reflection_model_that_reads_only_text_still_writes():
    def text_only(prompt):
        if images(prompt):
            raise dspy.lm15.InvalidRequestError("This model does not support image input.")
        return {"new_instructions": "Say label0."}

    with dspy.context(lm=scripted_lm(lambda prompt: {"answer": prompt.instructions[4:-1]})):
        race = kit.Race(lambda example, got: got.answer == "label0", reflection_lm=scripted_lm(text_only), workers=1)
        tuned = race.compile(dspy.Predict("photo: dspy.Image -> answer"), trainset=photos(3), valset=photos(3, 100))
    assert tuned.signature.instructions == "Say label0."
