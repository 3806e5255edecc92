"""torch's compiler, tracers, profiler and DDP's extras. Stock Gloo is the control."""

import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from c10dplug import backend_of
from c10dplug.bridge.version import RELEASE
from ranks import await_post, post, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")  # The compiler and the profiler have many of their own.


def _frames(rank):
    def function(tensor, group):
        doubled = (lambda each: each * 2)(tensor)  # torch 2.8 gives up on the frame around it.
        dist.broadcast(doubled, 0, group)
        dist.all_reduce(doubled, group=group, async_op=True).wait()
        for work in dist.batch_isend_irecv(
            [dist.P2POp(op, tensor + 1, 1 - rank, group) for op in (dist.isend, dist.irecv)]
        ):
            work.wait()
        return doubled / group.size()

    compiled = []
    torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: compiled.append(code.co_filename))
    result = torch.compile(function, backend="eager")(torch.ones(2) + rank, dist.group.WORLD)
    assert result.tolist() == [2, 2] and compiled, (result, compiled)
    assert [name for name in compiled if "/c10dplug/" in name or "/c10dplug_" in name] == [], compiled


def test_dynamo_compiles_no_frame_of_the_framework():
    run_ranks(_frames)


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.seen.append(operator.name())
            self.result = operator(*args, **kwargs or {})
            return self.result
        return operator(*args, **kwargs or {})


def calls(rank, group):
    one, many, blocks = torch.ones(2) + rank, torch.arange(4.0) + rank, [torch.zeros(2), torch.zeros(2)]
    yield dist.all_reduce(one, dist.ReduceOp.MAX, group, async_op=True), [one]
    yield dist.broadcast(many, 1, group), [many]
    yield dist.reduce(reduced := one + rank, 1, dist.ReduceOp.PRODUCT, group), [reduced] * rank
    yield dist.all_gather(blocks, one + rank, group), blocks
    yield dist.all_gather_into_tensor(many, one + rank, group), [many]
    yield dist.reduce_scatter_tensor(one, many, group=group), [one]
    yield dist.all_to_all_single(out := torch.zeros(2 + 4 * rank), many, [1 + 2 * rank] * 2, [1, 3], group), [out]
    yield dist.gather(one, blocks if rank else None, 1, group), blocks
    yield dist.scatter(one, blocks if rank else None, 1, group), [one]
    yield dist.all_reduce_coalesced([one, many], group=group), [one, many]
    yield (dist.isend if rank else dist.irecv)(many, 1 - rank, group, 5), [many]
    yield dist.isend(one, 0, group, 6) if rank else dist.irecv(one, None, group, 6), [one]
    yield dist.barrier(group), []


def _modes(rank):
    outcomes = []
    for group in dist.group.WORLD, dist.new_group(backend="gloo"):
        with Listing() as mode:
            results = [
                (work and work.wait(), [each.tolist() for each in tensors]) for work, tensors in calls(rank, group)
            ]
        outcomes.append((mode.seen, results))
    assert outcomes[0] == outcomes[1] and len(outcomes[0][0]) == 13

    with Listing(), allow_inflight_collective_as_graph_input_ctx():
        work = dist.all_reduce(tensor := torch.ones(2), dist._make_nccl_premul_sum(3.0), async_op=True)
        assert torch._C._distributed_c10d._get_work_registry_size() == 1
        work.wait()
    assert tensor.tolist() == [6, 6] and torch._C._distributed_c10d._get_work_registry_size() == 0

    def function(tensor):
        dist.all_reduce(copy := tensor.clone())
        return copy * 2

    assert "allreduce_" in (graph := make_fx(function)(torch.ones(2))).code
    if RELEASE >= (2, 11):  # torch 2.8 hides a graph's reduce op, and has no fake kernels for these operators.
        assert graph(torch.ones(2) + rank).tolist() == [6, 6]
        for how in {"tracing_mode": "fake"}, {"pre_dispatch": True}:
            code = make_fx(lambda tensor: (function(tensor), dist.barrier()), **how)(torch.ones(2)).code
            assert "allreduce_" in code and "c10d.barrier" in code, how

    with Listing() as mode:  # As selective activation checkpointing does, it keeps a work and waits for it later.
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    gc.collect()
    assert dist.Work.unbox(mode.result[1]).wait()


def test_modes_see_what_they_see_on_gloo_and_a_traced_graph_runs():
    run_ranks(_modes)


def _outlives_the_profiler(rank):
    for turn in range(3):
        if rank == 1:
            await_post(f"stopped {turn}")
        with torch.profiler.profile(record_shapes=True) as profile:
            work = dist.all_reduce(tensor := torch.ones(7), async_op=True)
            time.sleep(0.05)
        post(f"stopped {turn}")
        work.wait()
        (event,) = [event for event in profile.events() if event.name == "plug-shm:all_reduce"]
        assert tensor[0] == 2 and event.input_shapes == [[7]] and event.is_async
        assert rank == 1 or event.time_range.elapsed_us() >= 50_000


def test_an_operation_may_outlive_the_profiler():
    run_ranks(_outlives_the_profiler, backend="plug-shm")


def _all_threads(rank):
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=config) as profile:
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    assert [event.name for event in profile.events()].count("plug-shm:all_reduce") == 2


def test_a_profiler_of_all_threads_sees_the_operations():
    run_ranks(_all_threads, backend="plug-shm")


def _ddp(rank):
    gradients = []
    for group in dist.group.WORLD, dist.new_group(backend="gloo"):
        for hook in dist.BuiltinCommHookType.FP16_COMPRESS, dist.BuiltinCommHookType.ALLREDUCE:
            model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
            model._register_builtin_comm_hook(hook)
            model(torch.full((1, 4), rank + 0.1)).sum().backward()
            gradients.append(model.module.weight.grad.tolist())
    assert gradients[:2] == gradients[2:] and gradients[0] != gradients[1]


def test_ddps_builtin_hooks():
    run_ranks(_ddp)


def _ephemeral(rank):
    dist.barrier()
    backend_of().set_timeout(timedelta(seconds=0.3))
    if RELEASE >= (2, 14):
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=60))
    else:  # torch passes it only to NCCL.
        backend_of()._add_ephemeral_timeout(timedelta(seconds=60))
    time.sleep(rank)
    dist.all_reduce(torch.ones(1))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0.3 s"):
            dist.all_reduce(torch.ones(1))
        post("failed")
    await_post("failed")


def test_an_ephemeral_timeout_lasts_for_one_collective():
    run_ranks(_ephemeral)


def errors(rank, backend):
    """Each call is made on a group of its own, by ranks 0 and 1 of four."""
    short, tensor = timedelta(seconds=0.3), torch.ones(1)
    reached = (
        "Rank 1 successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0"
    )
    for call, on_first, on_second in [
        (lambda group: group.barrier(short).wait(), "Timed out waiting 300ms for", ""),
        (lambda group: group.allreduce([tensor]).wait(short), "Operation timed out!", ""),
        (lambda group: group.send([tensor], 2, 0).wait(short), "Timed out waiting 300ms for send operation", ""),
        (lambda group: group.monitored_barrier(timedelta(0)), "Rank 0 timed out in monitoredBarrier after 0 ms", ""),
        (
            lambda group: dist.monitored_barrier(group, 3 * short),
            "Rank 2 failed to pass monitoredBarrier in 900 ms",
            reached,
        ),
        (
            lambda group: dist.monitored_barrier(group, 3 * short, True),
            "Ranks 2, 3 failed to pass monitoredBarrier",
            reached,
        ),
    ]:
        group = dist.new_group(backend=backend, timeout=timedelta(seconds=5))
        dist.barrier()
        if rank < 2 and (words := (on_first, on_second)[rank]):
            with pytest.raises(RuntimeError, match=words if backend == "gloo" else f" {words} "):
                call(group)
        dist.barrier()
        group.abort()


@pytest.mark.parametrize("backend", ["gloo", "plug-gloo"])
@pytest.mark.skipif(RELEASE < (2, 13), reason="this torch's barrier takes no timeout")
def test_errors_have_stock_gloos_words(backend):
    run_ranks(errors, backend, size=4, backend="gloo")
