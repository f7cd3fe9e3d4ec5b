"""What release 0.1 left in Temporal must still open. Never remake these fixtures."""

import asyncio
import contextvars
import gzip
import json
from pathlib import Path

from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from kit.temporal import DurableGraph
from kit.temporal.graphs.adapting import adapt
from kit.temporal.graphs.sealing import unseal
from kit.temporal.graphs.step import Host
from kit.temporal.graphs.step_store import StepStore
from kit.temporal.graphs.workflow import GraphWorkflow
from tests.stored import workflow

STORED = Path(workflow.__file__).parent


def test_payloads_version_1():
    assert unseal(json.loads((STORED / "payloads-1.json").read_text())) == workflow.VALUES


def test_a_history_of_version_1_has_the_same_queue_and_replays():
    events = gzip.decompress((STORED / "workflow-1.json.gz").read_bytes()).decode()
    history = WorkflowHistory.from_json("stored-one", events)
    graph = workflow.build("threads.db")
    queue = DurableGraph(graph, "stored").queue
    assert history.events[0].workflow_execution_started_event_attributes.task_queue.name == queue
    host = Host(graph, None, None, StepStore(graph.checkpointer), contextvars.Context())
    GraphWorkflow.served["replay-test"], plugin = adapt(host, "stored")
    replayer = Replayer(workflows=[GraphWorkflow], plugins=[plugin], build_id="test")
    assert asyncio.run(replayer.replay_workflow(history)).replay_failure is None
    [result] = history.events[-1].workflow_execution_completed_event_attributes.result.payloads
    assert unseal(json.loads(result.data))["sizes"] == [33_000, 5]
