"""Generated word problems, solved by one plan of calculations: kit compile evals/rewoo.py"""

import kit
from evals.word_problems import splits as sample
from graphs.rewoo import build
from programs.calculator import calculate

graph = build(calculate, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=kit.graders.numeric(), lm=kit.lm("local", max_tokens=64), **sample())
