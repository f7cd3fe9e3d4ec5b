"""Programs with a pool, made without a race."""

import random
import threading

import dspy
from langchain_core.embeddings import Embeddings

import kit
from kit.evaluation.discovery import explore
from kit.models import lexical
from kit.optimize.race.candidates import Prompt, with_prompts
from kit.optimize.race.demo_pool import DemoPool
from kit.optimize.race.pooling import pool_sites
from tests.optimize.topics import METRIC, copier, requests

TRAIN = requests(60, 1)


def pooled(graph, **options):
    """With a shortcut and the three nearest demos at its one call site. It is saved as p.json."""
    program = kit.GraphProgram(graph, **options)
    with dspy.context(lm=copier()):
        explore(program, TRAIN[:3], 1, METRIC)
    [(name, found)] = pool_sites(program, DemoPool(program, TRAIN, None, random.Random(0)), []).items()
    tuned = with_prompts(program, {name: Prompt(pooled=found, nearest=3, shortcut=found.shortcuts[0])})
    tuned.save("p.json")
    return tuned


class Hosted(Embeddings):
    model, api_key = "words-1", "not-for-the-file"

    def __init__(self):
        self.error, self.threads = None, set()

    def embed_documents(self, texts):
        self.threads.add(threading.current_thread())
        if self.error:
            raise self.error
        return lexical.embed(texts)[:, :256].tolist()

    def embed_query(self, text):
        raise AssertionError("Requests are compared with requests, so both are embedded alike.")
