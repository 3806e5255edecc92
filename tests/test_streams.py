"""The stream logic of the framework and of the native kit, on the stream model. No hardware is involved."""

import importlib
import importlib.util

import pytest
import torch
import torch.distributed as dist

from c10dplug import backend_of
from c10dplug.bridge.version import RELEASE
from judging import judge, outcomes
from ranks import run_ranks

pytestmark = pytest.mark.skipif(
    RELEASE < (2, 11) or not importlib.util.find_spec("c10dplug_sim"), reason="the model needs c10dplug-sim"
)
MODEL = "c10dplug_faults.stream_model"


def register_plugins():
    importlib.import_module(MODEL)


def test_stream_clauses_pass(launcher):
    keyword = "STREAM- or COAL-2 or WORK-11 or (LAY-1 and stepped) or (VAL-8 and avg and all_reduce-)"
    results = outcomes(judge(launcher, "stream-model", keyword, world_size=2, imports=(MODEL,)))
    assert {case: outcome for case, outcome in results.items() if outcome != "passed"} == {}
    assert {f"STREAM-{number}" for number in range(1, 5)} <= {case.partition("[")[0] for case in results}


def _no_host_waits(rank, captured):
    streams = importlib.import_module(MODEL).streams
    strided, gathered = torch.ones(4, 2, device="sim")[:, 0], [torch.zeros(4, device="sim") for _ in range(2)]
    dist.all_reduce(strided, async_op=True).wait()  # An eager operation, whose event a capture must not touch.
    streams.capturing, before = captured, streams.host_waits
    for _ in range(2):
        with streams.stream(streams.Stream()) if captured else streams.stream(streams.current_stream()):
            work = dist.all_reduce(strided, async_op=True)
            dist.all_gather(gathered, strided)
            work.wait()
            dist.all_reduce(strided, dist.ReduceOp.AVG, async_op=True).wait()
    streams.capturing = False
    assert streams.host_waits == before
    if not captured:
        assert [tensor.tolist() for tensor in (strided, *gathered)] == [[8] * 4] * 3


@pytest.mark.parametrize("captured", [False, True])
def test_the_framework_never_waits_for_the_device(captured):
    run_ranks(_no_host_waits, captured, backend="stream-model")


def _abort(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1, device="sim"), async_op=True)
        assert not work.is_completed()
        backend_of().abort()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            work.wait()
        store.set("done", "")
    store.wait(["done"])


def test_abort_fails_queued_work():
    run_ranks(_abort, backend="stream-model")
