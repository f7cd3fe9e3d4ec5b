"""The coder's projects and hidden tests, with a supervisor watching. To see whether it helps:

kit eval evals/coder.py --save alone.json
kit eval evals/supervisor.py --save supervised.json
kit compare alone.json supervised.json
"""

import dataclasses

from evals import coder
from graphs.supervisor import graph

task = dataclasses.replace(coder.task, graph=graph, checks=None)
sample = coder.sample
