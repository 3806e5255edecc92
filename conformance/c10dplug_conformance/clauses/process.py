"""The process around a backend: it forks, takes signals, changes its modes, and initialises again."""

from __future__ import annotations

import atexit
import contextlib
import gc
import multiprocessing
import os
import pickle
import random
import resource
import signal
import subprocess
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import torch.distributed as dist

from ..kit.call import Call, expect_usable
from ..kit.modes import MODES, making_tensors
from ..kit.operations import BASIC_OPS, OPERATIONS
from ..kit.rank import Rank
from ..kit.waiting import complete_with_late_peer, stay_away, warm_up
from ..model import MUST, SHOULD, clause, grid

_OPS = (*BASIC_OPS, OPERATIONS["barrier"].name)
_SPECIAL_MODES = [mode for mode in MODES if mode != "plain"]
#: The child's own fate is not judged. It lacks the backend's threads, and may wait for them.
_CHILD_SECONDS = 0.5
_PROGRAMS_SIGNALS = "HUP", "INT", "QUIT", "TERM", "ALRM", "PIPE", "CHLD", "USR1", "USR2"


def _verify_all(rank: Rank, group: dist.ProcessGroup | None = None, seed: int = 0) -> None:
    for op in rank.claimed(_OPS):
        if op.ranks <= rank.size:
            Call(rank, op, group=group, seed=seed).verify()


def _run_exit_handlers() -> None:
    atexit._run_exitfuncs()
    gc.collect()


_CHILDREN: dict[str, Callable[[], object]] = {
    "returns": lambda: None,
    "runs_exit_handlers": _run_exit_handlers,
    "execs": lambda: os.execv("/bin/sh", ["sh", "-c", ":"]),
    "stays": signal.pause,
}


@contextlib.contextmanager
def _child(rank: Rank, work: Callable[[], object], wait: bool) -> Iterator[None]:
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    try:
        child.join(rank.scaled(_CHILD_SECONDS) if wait else 0)
        yield
    finally:
        child.kill()
        child.join()


@clause(
    "PROC-1",
    MUST,
    rule="A group goes on working when its process forks a child, whatever becomes of the child.",
    why="DataLoader forks its workers. One that cleaned up what it had inherited closed its parent's connections.",
    fix="Note the process id when a communicator is made, and do nothing to it in any other process.",
    ranks=2,
    cases=grid(child=_CHILDREN, work=("none", "pending")),
    quick=1,
)
def forks(rank: Rank, child: str, work: str) -> None:
    group = rank.new_world()
    _verify_all(rank, group)
    call = Call(rank, "all_reduce", group=group, shape=(5000,), seed=1)
    works = call.start() if work == "pending" and rank.index else []
    with _child(rank, _CHILDREN[child], wait=child != "stays"):
        rank.meet()
        with rank.promptly("operations after a fork", seconds=5):
            call.wait(works or call.start())
            call.check()
            _verify_all(rank, group, seed=2)
            expect_usable(rank)
        with rank.promptly("destroying the group after a fork", seconds=5):
            rank.tidy_up()


@clause(
    "PROC-8",
    MUST,
    rule="A forked child can read the host tensors that its parent has passed to the backend.",
    why="A library that registers memory for a network card can keep it from children. A DataLoader's worker then "
    "crashes on its dataset.",
    fix="Register a buffer of your own, or undo MADV_DONTFORK when the operation ends.",
    ranks=2,
    quick=0,
)
def child_reads(rank: Rank) -> None:
    if rank.device.type != "cpu":
        rank.notes["not_run"] = "a forked child cannot use an accelerator"
        return
    calls = [Call(rank, op, shape=(70_000,)) for op in rank.claimed(BASIC_OPS)]
    for call in calls:
        call.run()
    arrays = [buffer.tensor.numpy() for call in calls for buffer in call.inputs + call.outputs]
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with ours, theirs, _child(rank, lambda: theirs.send_bytes(_digest(arrays)), wait=False):
        seen = ours.recv_bytes() if rank.eventually(ours.poll) else "no answer: the child crashed or hangs"
    rank.expect_equal("a digest of the tensors in a child", seen, _digest(arrays))


def _digest(arrays: list[Any]) -> bytes:
    return str([zlib.crc32(array) for array in arrays]).encode()


@contextlib.contextmanager
def _timer_signals() -> Iterator[None]:
    """SIGALRM goes to the main thread as a rule, and SIGPROF to whichever thread is running."""
    timers = {signal.ITIMER_REAL: signal.SIGALRM, signal.ITIMER_PROF: signal.SIGPROF}
    for timer, number in timers.items():
        signal.signal(number, lambda *_: None)
        signal.setitimer(timer, 0.001, 0.001)
    try:
        yield
    finally:
        for timer, number in timers.items():
            signal.setitimer(timer, 0)
            signal.signal(number, signal.SIG_IGN)  # One may still be on its way.


@contextlib.contextmanager
def _pauses() -> Iterator[None]:
    """As under a debugger or a scheduler. Waits such as epoll's then fail with EINTR on every thread."""
    script = 'for turn in 1 2 3; do sleep 0.01; kill -STOP "$0"; sleep 0.01; kill -CONT "$0"; done'
    with subprocess.Popen(["/bin/sh", "-c", script, str(os.getpid())]):
        yield


@clause(
    "PROC-2",
    MUST,
    rule="A signal whose handler returns, or a pause of the process, neither ends nor spoils an operation, or "
    "the making of a group.",
    why="Profilers, timers and children send signals all the time. System calls then return early, or write a part.",
    fix="Repeat a system call that fails with EINTR, and go on after a short read or write.",
    ranks=2,
    cases=grid(op=(*_OPS, "new_group"), by=("timers",))
    + grid(op=("all_reduce", OPERATIONS["send_recv"].name), by=("pauses",)),
    quick=2,
)
def signals(rank: Rank, op: str, by: str) -> None:
    if op == "new_group":
        with _timer_signals():
            time.sleep(0.02 * rank.is_last)
            expect_usable(rank, rank.new_world())
            rank.tidy_up()
        return
    calls = [Call(rank, op, shape=(numel,), seed=numel) for numel in (5, 70_000)]
    warm_up(calls[0])
    with _timer_signals() if by == "timers" else _pauses():
        if by == "pauses" and calls[0].me == calls[0].awaited:
            time.sleep(0.08)
        ways = "blocking", "future" if calls[1].operation.returns == "futures" else "wait"
        snapshots = [complete_with_late_peer(call, way) for call, way in zip(calls, ways, strict=True)]
    for call, snapshot in zip(calls, snapshots, strict=True):
        call.check(snapshot)


@clause(
    "PROC-3",
    MUST,
    rule="Every operation is right under inference mode, no_grad, autocast, another default dtype or device and "
    "deterministic algorithms, also if the mode ends before the wait, or held when the group was made.",
    why="Most modes belong to a thread. A worker thread without inference mode may not write an inference tensor.",
    fix="Give every scratch tensor its dtype and device, and write the user's tensors below autograd.",
    ranks=2,
    cases=grid(op=(*_OPS, "functional.all_reduce", "functional.reduce_scatter_tensor"), mode=_SPECIAL_MODES)
    + grid(made=("new_group",), mode=_SPECIAL_MODES),
)
def modes(rank: Rank, mode: str, op: str = "", made: str = "") -> None:
    with making_tensors(mode):
        calls = [Call(rank, op, seed=seed) for seed in range(2) if op]
    if made:
        _first_used_under(rank, mode)
        return
    with MODES[mode](rank.device):
        calls[0].run()
        handles = calls[1].start()
    calls[1].wait(handles)
    for call in calls:
        call.check()


def _first_used_under(rank: Rank, mode: str) -> None:
    """What a backend allocates then, and keeps, has to serve without the mode."""
    with MODES[mode](rank.device):
        group = rank.new_world()
    with making_tensors(mode):
        calls = [Call(rank, op, group=group) for op in rank.claimed(_OPS)]
    with MODES[mode](rank.device):
        for call in calls:
            call.run()
    for call in calls:
        call.check()
    _verify_all(rank, group, seed=1)


def _process_state() -> dict[str, object]:
    tiny = torch.tensor(2.0**-130)
    return {
        "torch's generator": hash(torch.get_rng_state().numpy().tobytes()),
        "Python's generator": hash(random.getstate()),
        "NumPy's generator": hash(pickle.dumps(numpy.random.get_state())),
        "gradient mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "the default dtype": torch.get_default_dtype(),
        "the precision of matrix products": torch.get_float32_matmul_precision(),
        "a subnormal number times two": (tiny * 2).item(),
        "the blocked signals": signal.pthread_sigmask(signal.SIG_BLOCK, []),
    }


@clause(
    "PROC-4",
    MUST,
    rule="A backend leaves the process as it found it: its random generators, its modes and its signal handlers.",
    why="A number drawn for a name changes every later dropout mask. A replaced handler loses the job's checkpoint.",
    fix="Draw from a generator of your own, restore each mode that you change, and install no handler.",
    bare=True,
)
def leaves_the_process_alone(rank: Rank) -> None:
    numbers, handled = [signal.Signals[f"SIG{name}"] for name in _PROGRAMS_SIGNALS], list[int]()
    for number in numbers:
        signal.signal(number, lambda number, _: handled.append(number))
    # Loading a library that was linked with -ffast-math switches flush-to-zero on, and that may be over by now.
    before = _process_state() | {"a subnormal number times two": 2.0**-129}

    def expect_unchanged(after: str) -> None:
        for what, state in _process_state().items():
            rank.expect_equal(f"{what} after {after}", state, before[what])
        handled.clear()
        for number in numbers:
            signal.raise_signal(number)
        lost = [number.name for number in numbers if number not in handled]
        rank.expect_equal(f"the signals that no longer reach the program's handlers after {after}", lost, [])

    _through_a_life(rank, expect_unchanged)


def _through_a_life(rank: Rank, expect_unchanged: Callable[[str], None]) -> None:
    rank.init_process_group()
    expect_unchanged("init_process_group")
    _verify_all(rank)
    (call := Call(rank, "all_reduce", shape=(100_000,))).wait(call.start())
    expect_unchanged("the operations")
    rank.meet()
    dist.destroy_process_group()
    expect_unchanged("destroy_process_group")


@clause(
    "PROC-7",
    SHOULD,
    rule="A backend leaves the process's settings as it found them: torch's number of threads, the calling thread's "
    "cores, the working directory, the umask, and the environment variables that were set.",
    why="A thread that is left bound to one core passes that on to every worker of a DataLoader.",
    fix="Bind your own threads, and restore what you have to change while you connect.",
    bare=True,
)
def leaves_the_settings_alone(rank: Rank) -> None:
    variables = os.environ.keys() - {"MASTER_ADDR", "MASTER_PORT"}  # The suite sets these itself, as torchrun does.

    def settings() -> dict[str, object]:
        os.umask(mask := os.umask(0o077))
        return {
            "torch's number of threads": torch.get_num_threads(),
            # macOS binds no thread to cores.
            "the cores of the calling thread": os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
            "the working directory": os.getcwd(),
            "the umask": mask,
            **{f"a digest of the variable {name}": hash(os.environ.get(name)) for name in variables},
        }

    before = settings()

    def expect_unchanged(after: str) -> None:
        for what, state in settings().items():
            rank.expect_equal(f"{what} after {after}", state, before[what])

    _through_a_life(rank, expect_unchanged)


@clause(
    "PROC-5",
    MUST,
    rule="A process can initialise again with another rank and world size, and make the same subgroups again.",
    why="Elastic jobs renumber their ranks. A rank, a size or a connection that is kept from before mixes them up.",
    fix="Keep nothing of a group in the process, or in the store under a name that the next one will have.",
    ranks=2,
    cases=grid(store=("new", "same")),
    quick=0,
    bare=True,
)
def lives_again(rank: Rank, store: str) -> None:
    everyone = list(range(rank.size))
    rank.keep(first := rank.new_store())
    for life, members in enumerate((everyone, everyone[::-1], everyone[1:], everyone)):
        rank.keep(chosen := first if store == "same" else rank.new_store())
        if rank.index in members:
            if rank.index == members[life % len(members)]:  # The others have time to read what it left in the store.
                time.sleep(0.05)
            with rank.promptly(f"life {life + 1} of the default group", seconds=15):
                rank.init_process_group(chosen, rank=members.index(rank.index), world_size=len(members))
                for group in None, dist.new_group(**rank.group_options()):
                    _expect_members(rank, group, members, life)
        rank.meet()
        if rank.index in members:
            dist.destroy_process_group()
        rank.meet()


def _expect_members(rank: Rank, group: dist.ProcessGroup | None, members: list[int], life: int) -> None:
    found = torch.zeros(len(members), dtype=torch.int64, device=rank.device)
    dist.all_gather_into_tensor(found, torch.tensor([rank.index + 100 * life], device=rank.device), group)
    rank.expect_tensor(f"the result of all_gather in life {life + 1}", found, torch.tensor(members) + 100 * life)
    if "p2p" in rank.capabilities and len(members) > 1:
        me, received = members.index(rank.index), torch.zeros_like(found)
        send = dist.P2POp(dist.isend, found + me, (me + 1) % len(members), group)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (me - 1) % len(members), group)]):
            work.wait()
        rank.expect_tensor(f"the message in life {life + 1}", received, found + (me - 1) % len(members))


@contextlib.contextmanager
def _low_descriptors_taken() -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], min(4096, limits[1])), limits[1]))
    with contextlib.ExitStack() as taken:
        for _ in range(1024 if resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 2048 else 0):
            taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


@clause(
    "PROC-6",
    MUST,
    rule="A group works whatever its process did before: opened many files, seeded its generators alike on all "
    "ranks, made the group on a thread that has ended, or left the directory.",
    why="select() breaks above descriptor 1,023, and names drawn from a seeded generator are the same for two groups.",
    fix="Use poll or epoll, take names from the system's randomness, and tie nothing to a thread or a relative path.",
    ranks=2,
    cases=grid(before=("many_files", "equal_seeds", "ended_thread", "other_directory")),
    quick=1,
)
def surroundings(rank: Rank, before: str) -> None:
    def make() -> dist.ProcessGroup:
        if before == "equal_seeds":
            for seed in random.seed, numpy.random.seed, torch.manual_seed:
                seed(0)
        expect_usable(rank, group := rank.new_world())
        return group

    with contextlib.ExitStack() as stack:
        if before == "many_files":
            stack.enter_context(_low_descriptors_taken())
        groups = [rank.in_thread(make).result() if before == "ended_thread" else make() for _ in range(2)]
        if before == "other_directory":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        calls = [Call(rank, "all_reduce", group=group, seed=seed) for seed, group in enumerate(groups)]
        if rank.is_last:
            stay_away(calls[0], "issued")
        pending = [(call, call.start()) for call in calls]
        rank.post("issued")
        for call, works in pending:
            call.wait(works)
            call.check()
            _verify_all(rank, call.group)
        rank.tidy_up()
