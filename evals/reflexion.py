"""Generated word problems, solved by trying, checking and trying again: kit compile evals/reflexion.py"""

import kit
from evals.word_problems import splits as sample
from graphs.reflexion import build

graph = build(checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=kit.graders.numeric(), lm=kit.lm("local", max_tokens=64), **sample())
