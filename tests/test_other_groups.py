"""Other people's groups cannot tell that a plugin's group exists, or has existed."""

import _signal
import contextlib
import faulthandler
import gc
import signal
import sys
import tempfile
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import _functional_collectives  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import c10dplug
from c10dplug.bridge import patching, probing, table
from c10dplug.bridge.common.calls import Calls, collective_methods
from c10dplug.bridge.version import HAS_PYTHON_BACKEND
from ranks import run_ranks
from recording import eventually

CPU, TYPES = torch.device("cpu"), dist.ProcessGroup.BackendType
OLDER_NAMES = {"alltoall_base", "_allgather_base", "_reduce_scatter_base", "allreduce", "broadcast", "barrier"}


def arguments(name):
    """Return those of a call of ProcessGroup's method on a group of one rank."""
    one, other = torch.zeros(2), torch.arange(2.0)
    collectives = {
        "allreduce": ([other], dist.AllreduceOptions()),
        "allreduce_coalesced": ([one, other], dist.AllreduceCoalescedOptions()),
        "broadcast": ([other], dist.BroadcastOptions()),
        "reduce": ([other], dist.ReduceOptions()),
        "allgather": ([[one]], [other], c10d.AllgatherOptions()),
        "all_gather_single": (one, other, c10d.AllgatherOptions()),
        "allgather_coalesced": ([[one]], [other], c10d.AllgatherOptions()),
        "all_gather_single_coalesced": ([one], [other], c10d.AllgatherOptions()),
        "reduce_scatter": ([one], [[other]], dist.ReduceScatterOptions()),
        "reduce_scatter_single": (one, other, dist.ReduceScatterOptions()),
        "reduce_scatter_single_coalesced": ([one], [other], dist.ReduceScatterOptions()),
        "alltoall": ([one], [other], dist.AllToAllOptions()),
        "all_to_all_single": (one, other, [], [], dist.AllToAllOptions()),
        "gather": ([[one]], [other], dist.GatherOptions()),
        "gather_single": (one, other, dist.GatherOptions()),
        "scatter": ([one], [[other]], dist.ScatterOptions()),
        "barrier": (dist.BarrierOptions(),),
        "send": ([], 0, 0),  # Gloo refuses these, where it would wait for a peer.
        "recv": ([], 0, 0),
        "recv_anysource": ([], 0),
    }
    if name in collective_methods():
        return collectives[getattr(Calls, name).__name__]
    return {
        "_end_coalescing": (CPU,),
        "_register_on_completion_hook": (print,),
        "_add_ephemeral_timeout": (timedelta(seconds=1),),
        "split_group": ("no ranks",),  # A real split of a bare Gloo backend crashes torch.
    }.get(name, ())


def finished(self, *args, **kwargs):
    (future := torch.futures.Future()).set_result([])
    return c10d._create_work_from_future(future)


def enclosed(kind, backend_type, backend):
    group = kind(dist.HashStore(), 0, 1)
    group._register_backend(CPU, backend_type, backend)
    group._set_default_backend(backend_type)
    return group, backend


def other_groups():
    """The classes are new each time, since pybind remembers which methods a class does not override."""

    def gloo():
        return dist.ProcessGroupGloo(dist.HashStore(), 0, 1)

    class Passing(dist.ProcessGroup):
        def allreduce(self, tensors, opts):
            return super().allreduce(tensors, opts)

    yield "stock", *enclosed(dist.ProcessGroup, TYPES.GLOO, gloo())
    yield "older names", type("Older", (dist.ProcessGroup,), dict.fromkeys(OLDER_NAMES, finished))(0, 1), None
    yield "no override", type("Bare", (dist.ProcessGroup,), {})(0, 1), None
    if HAS_PYTHON_BACKEND:
        yield "super", *enclosed(Passing, TYPES.GLOO, gloo())
        backend = type("Python", (c10d.Backend,), dict.fromkeys(collective_methods(), finished))(0, 1)
        yield "backend", *enclosed(dist.ProcessGroup, TYPES.CUSTOM, backend)


def outcome(method, given):
    try:
        result = method(*given)
        if isinstance(result, dist.Work):
            result.wait()
    except Exception as error:
        return type(error).__name__, str(error)[:40]
    tensors = [leaf.tolist() for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]
    return result if isinstance(result, str | bool) else type(result).__name__, tensors


def walk():
    """Call every method that we know of, and see where all the others lead."""
    paths = [path for row in table.PATCHES for path in row.target.paths if path.startswith(f"{patching.GROUP}.")]
    called, seen = {*collective_methods(), *(path.rpartition(".")[2] for path in paths)}, {}
    for kind, group, _ in other_groups():
        for name in dir(group):
            if not name.startswith("__") and callable(getattr(type(group), name, None)):
                method = getattr(group, name)
                function = getattr(method, "__func__", method)
                seen[kind, name] = getattr(function, "__code__", function)
                # torch itself crashes on these for a group that lacks a backend or a store.
                if name in called and (name in collective_methods() or kind in ("stock", "super")):
                    seen[kind, name, "called"] = outcome(method, arguments(name))
    return seen


def process_state():
    rows = [row for row in table.PATCHES if not row.stays and "SYMMETRIC" not in row.when.name]
    targets = {path: probing.find(path) for row in rows for path in row.target.paths if probing.exists(path)}
    calls = [(id(each._op), id(each.default._op)) for path, each in targets.items() if path.startswith("torch.ops.")]
    classes = [dict(vars(each)) for each in (dist.ProcessGroup, torch._C.Future)]
    handlers = _signal.signal, _signal.getsignal, real_handler(signal.SIGUSR1)
    kernels = torch._C._dispatch_dump("c10d::allreduce_")
    return targets, calls, classes, handlers, kernels, dist.destroy_process_group, dist.get_global_rank


real_handler = _signal.getsignal


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def init():
    dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1)


def use(group):
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    eventually(work.is_completed)  # Never, if the group has lost its methods.
    return work


def _before_while_and_after(rank):
    warnings.simplefilter("ignore")  # Of deprecated names.
    before = walk()
    assert sum(len(key) == 3 for key in before) > 50
    for _ in range(2):
        init()
        use(None), use(own := c10dplug.create_group("plug-gloo", dist.HashStore(), 0, 1))
        assert walk() == before
        own.shutdown(), dist.destroy_process_group()
        assert walk() == before


def test_every_method_of_other_groups_is_the_same_before_while_and_after():
    run_ranks(_before_while_and_after, size=1, backend=None)


def _descendants(rank):
    use(child := dist.group.WORLD.split_group([0, 1]))
    use(child.split_group([0, 1]))
    dist.barrier()
    if rank == 0:
        use(dist.shrink_group([1]))


def _reconfigured(rank):
    dist.init_process_group("plug-gloo", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)
    dist._reconfigure(1, [dist._get_reconfigure_handle()]).wait()
    use(None)
    dist.all_to_all_single(output := torch.zeros(1), torch.ones(1))
    assert output.item() == 1


@pytest.mark.skipif(not HAS_PYTHON_BACKEND, reason="a plugin's group has a class of its own")
def test_groups_that_come_from_ours_have_our_methods():
    run_ranks(_descendants)
    run_ranks(_reconfigured, size=1, backend=None)


def _python_that_runs(rank):
    def note(frame, event, argument):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("c10dplug."):
            functions.add(frame.f_code.co_name)

    with Mode():
        dist.all_reduce(torch.ones(1))
    group, functions = dist.new_group(backend="gloo"), set()
    sys.setprofile(note)
    dist.all_reduce(torch.ones(1), group=group), dist.barrier(group)
    sys.setprofile(None)
    assert functions <= {"__get__"}


def test_a_stock_collective_runs_next_to_none_of_our_code():
    run_ranks(_python_that_runs, size=1)


def _on_another_thread():
    init()
    work = use(None)
    (thread := threading.Thread(target=dist.destroy_process_group)).start()
    thread.join()
    return work


def _destroyed():
    init()
    work = use(dist.new_group())
    dist.destroy_process_group()
    return work


def _aborted():
    init()
    work, kept = use(None), dist.group.WORLD
    dist.distributed_c10d._abort_process_group()
    return work, kept


def _dropped():
    return use(c10dplug.create_group("plug-gloo", dist.HashStore(), 0, 1))


def _never_made():
    with pytest.raises(RuntimeError):
        c10dplug.create_group("plug-gloo", dist.HashStore(), 0, 2, timeout=timedelta(seconds=0.1))


def _all_is_put_back(rank):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(None))
    with tempfile.TemporaryFile() as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)  # A handler in C, in front of Python's.
        before = process_state()
        for life in _destroyed, _on_another_thread, _aborted, _dropped, _never_made, _destroyed:
            left = tree_leaves(life())
            gc.collect()
            assert process_state() == before, life.__name__
            if left[0] is not None:
                assert left[0].wait() and left[0].get_future().then(lambda done: done.wait()).wait()[0].item() == 1
                assert process_state() == before, life.__name__
        signal.raise_signal(signal.SIGUSR1)
        assert dump.tell() and heard == [None]
        faulthandler.unregister(signal.SIGUSR1)


def test_the_last_group_puts_everything_back():
    run_ranks(_all_is_put_back, size=1, backend=None)


def _threads_come_and_go(rank):
    def lives():
        for _ in range(8):
            use(group := c10dplug.create_group("plug-gloo", dist.HashStore(), 0, 1))
            group.shutdown()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before, threads = process_state(), [threading.Thread(target=lives) for _ in range(2)]
    [thread.start() for thread in threads]
    while any(thread.is_alive() for thread in threads):
        dist.group.WORLD.allreduce([torch.ones(1, dtype=torch.cfloat).conj().imag]).get_future().wait()
        time.sleep(0.001)
    gc.collect()
    assert process_state() == before


def test_groups_come_and_go_on_threads_beside_a_stock_one():
    run_ranks(_threads_come_and_go, size=1, backend=None)


def _signals(rank):
    def interrupted(*_):
        signal.raise_signal(signal.SIGUSR1)
        reached.append(torch._C._current_graph_task_id())

    reached, leaf = [], torch.ones(1, requires_grad=True)
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    use(None)
    groups = [(type("Python", (dist.ProcessGroup,), {"allreduce": interrupted})(0, 1), None)]
    if HAS_PYTHON_BACKEND:
        backend = type("Python", (c10d.Backend,), {"allreduce": interrupted})(0, 1)
        groups.append(enclosed(dist.ProcessGroup, TYPES.CUSTOM, backend))
    for group, _ in groups:
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(torch.ones(1), group=group)
        hook = leaf.register_hook(lambda gradient, group=group: dist.all_reduce(gradient, group=group))
        with pytest.raises(KeyboardInterrupt):
            leaf.sum().backward()
        hook.remove()
    assert not reached, reached


def test_a_signal_interrupts_another_python_backend():
    run_ranks(_signals, size=1)


def _compiled_batch(rank):
    def exchange(tensor):
        members = [dist.P2POp(dist.isend, tensor, 1 - rank, group), dist.P2POp(dist.irecv, got, 1 - rank, group)]
        for work in dist.batch_isend_irecv(members):
            work.wait()
        return got + 1

    group, got, graphs = dist.new_group(backend="gloo"), torch.zeros(1), []
    with torch._dynamo.config.patch(enable_p2p_compilation=True), contextlib.suppress(ZeroDivisionError):
        torch.compile(exchange, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or (lambda *_: 1 / 0))(
            torch.ones(1)
        )
    assert "batch_p2p_ops" in graphs[0].code


@pytest.mark.skipif(not hasattr(torch.ops._c10d_functional, "batch_p2p_ops"), reason="dynamo compiles no messages")
def test_dynamo_still_knows_a_function_that_we_have_replaced():
    run_ranks(_compiled_batch)


def _scripted(rank):
    def wait(tensor):
        return torch.ops._c10d_functional.wait_tensor(tensor)

    assert torch.jit.script(wait)(torch.ones(1)) == 1


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is (deprecated|not supported in Python 3.14)")
def test_torchscript_still_takes_an_operator_that_we_have_replaced():
    run_ranks(_scripted, size=1)
