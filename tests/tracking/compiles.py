"""A small compile of each kind. Each returns its run's id."""

from contextlib import suppress

import kit
from kit import context
from kit.testing import scripted_lm
from tests.shapes import exact, learner, rows, two_steps

MARKUP = "``` <b>x</b> | [a](b) *c*"


class Edit:
    def __init__(self, edit):
        self.edit = edit

    def compile(self, student, *, trainset, valset=None):
        self.edit(student)
        return student


def model(prompt):
    return dict.fromkeys(prompt.output_fields, MARKUP) if MARKUP in prompt.instructions else learner(prompt)


def compiled(name, optimizer, graph=None, **options):
    splits = {"train": rows(6), "val": rows(6, 100), "test": rows(12, 200)}
    lm = scripted_lm(model, price=(1, 2))
    return kit.compile(graph or two_steps(), exact, **splits | options, lm=lm, optimizer=optimizer, name=name)


def instruct(program, text):
    for predictor in program.predictors():
        predictor.signature = predictor.signature.with_instructions(text)
    return program


def better():
    return compiled("better", kit.Race(exact, rows=40)).run_id


def worse():
    shouting = compiled("shouting", Edit(lambda program: instruct(program, "SHOUT")), test=None).program
    return compiled("worse", Edit(lambda program: instruct(program, MARKUP)), shouting).run_id


def unchanged():
    return compiled("unchanged", Edit(id)).run_id


def interrupted(error=KeyboardInterrupt):
    ids = []

    def stop(program):
        ids.append(context.current().tracking_run.id)
        raise error

    with suppress(KeyboardInterrupt, ValueError):
        compiled("interrupted", Edit(stop))
    return ids[0]


def evaluated():
    return kit.evaluate(two_steps(), exact, rows(2), lm=scripted_lm(model))
