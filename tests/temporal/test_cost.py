"""A compile for cost on workers, against the same one run locally."""

import kit
from kit.temporal import Fleet

TASK = """
from tests.optimize.priced import CHEAP, DEAR, able, only_picks
large, small = scripted_lm(able, name="large", price=DEAR), scripted_lm(only_picks, name="small", price=CHEAP)
task = kit.Task(
    graph=two_steps(), metric=exact, train=rows(4), val=rows(6, 100), test=rows(2, 200), lm=large, models=[large, small]
)
"""


def test_call_sites_get_their_models_on_workers_although_one_answers_everywhere(server, write_task):
    script, task = write_task(TASK)
    splits = {name: task.split(name) for name in ("train", "val", "test")}
    options = {"lm": task.lm, "models": task.models, "goal": "cost", **splits}
    local = kit.compile(task.graph, task.metric, **options)
    server.serve_rows(script, task, other_models=task.offered_models)
    with Fleet(server.address, script, task):
        remote = kit.compile(task.graph, task.metric, **options)
    assert [line.model for line in remote.predictors] == ["small", "large"]
    assert remote.program.saved().fingerprint() == local.program.saved().fingerprint()
    assert remote.cost.saving == local.cost.saving
