"""Generated word problems, solved by planning and a calculator: kit compile evals/planner.py"""

import kit
from evals.word_problems import splits as sample
from graphs.planner import build
from programs.calculator import calculate

graph = build([calculate], turns_a_step=2, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=kit.graders.numeric(), lm=kit.lm("local", max_tokens=64), **sample())
