"""Random programs on two real ranks: threads, operations, ways of waiting, interrupts and failing hooks, all mixed.

The oracle runs each program in the order issued, which the framework promises wherever tensors overlap.
"""

import contextlib
import importlib
import importlib.util
import os
import socket
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection

import numpy
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import models
import puppet
from c10dplug import hookimpl
from c10dplug.bridge.version import RELEASE
from models import MODELS
from puppet import CALL_SECONDS, WAYS, WIDTH
from ranks import run_ranks

STREAMS = "stream-model"

vectors = st.lists(st.integers(-9, 9), min_size=WIDTH, max_size=WIDTH)
places = st.one_of(st.tuples(st.just("own"), vectors), st.tuples(st.sampled_from(["row", "column"]), st.integers(0, 3)))
per_rank = st.tuples(places, places)
threads = st.tuples(*[st.sampled_from([None, None, 0, 1])] * 2)
flags = st.tuples(st.booleans(), st.booleans())
ways = st.tuples(*[st.sampled_from(list(WAYS))] * 2)


def register_plugins():
    models.register_plugins()
    if os.environ["MODEL"] == STREAMS:
        model = importlib.import_module("c10dplug_faults.stream_model")
        model.streams._WATCHDOG_PATIENCE, kit = 0.02, model.backend.Communicator
        stock = kit.all_reduce

        @hookimpl
        def all_reduce(self, tensor, op, async_op):
            models.strike("all_reduce", None, "hook")
            return stock(self, tensor, op, async_op)

        kit.all_reduce = all_reduce


def _serve(rank, addresses):
    puppet.serve(rank, Client(addresses[rank]))


class Program(RuleBasedStateMachine):
    def __init__(self, model, pipes, counts):
        super().__init__()
        self.model, self.pipes, self.counts = MODELS.get(model, {"streams": True}), pipes, counts
        self.matrices = [numpy.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH) * (1 - 2 * rank) for rank in range(2)]
        self.numbers, self.unwaited, self.doomed = iter(range(10, 10**6)), [], False
        self.script = []
        self.tell("begin", [(model, matrix.tolist()) for matrix in self.matrices])

    def tell(self, method, arguments=((), ())):
        assert not self.counts["hangs"], "a rank has hung"
        for pipe, own in zip(self.pipes, arguments, strict=True):
            pipe.send((method, own))
        self.script.append((method, *arguments))
        hung = [rank for rank, pipe in enumerate(self.pipes) if not pipe.poll(CALL_SECONDS)]
        if hung:
            self.counts["hangs"] += 1
            print(*self.script, f"ranks {hung} hang in the last of these", sep="\n")
            pytest.fail("a rank has hung")
        answers, errors = zip(*(pipe.recv() for pipe in self.pipes), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return answers

    def view(self, rank, place):
        kind, which = place
        if kind == "own":
            return numpy.array(which)
        return self.matrices[rank][which] if kind == "row" else self.matrices[rank][:, which]

    def issue(self, kinds, where, tag, apply, async_op, thread, interrupt):
        views = [[self.view(rank, place) for place in where[rank]] for rank in range(2)]
        apply(*views)
        number, arguments = next(self.numbers), []
        for rank in range(2):
            expected = [v.tolist() if p[0] == "own" else None for v, p in zip(views[rank], where[rank], strict=True)]
            arguments.append(
                (number, kinds[rank], where[rank], tag, expected, async_op[rank], thread[rank], interrupt[rank])
            )
        self.tell("issue", arguments)
        self.unwaited.append(number)
        self.counts["operations"] += 1

    @rule(kind=st.sampled_from(["sum", "max"]), where=per_rank, async_op=flags, thread=threads, interrupt=flags)
    def all_reduce(self, kind, where, **how):
        def apply(first, second):
            first[0][:] = second[0][:] = (numpy.add if kind == "sum" else numpy.maximum)(first[0], second[0])

        self.issue([kind] * 2, [[place] for place in where], 0, apply, **how)

    @rule(where=per_rank, values=vectors, async_op=flags, thread=threads, interrupt=flags)
    def coalesced(self, where, values, **how):
        def apply(first, second):
            for mine, theirs in zip(first, second, strict=True):
                mine[:] = theirs[:] = mine + theirs

        self.issue(["coalesced"] * 2, [[place, ("own", values)] for place in where], 0, apply, **how)

    @rule(root=st.integers(0, 1), where=per_rank, async_op=flags, thread=threads, interrupt=flags)
    def broadcast(self, root, where, **how):
        self.issue(["broadcast"] * 2, [[place] for place in where], root, _copy_from(root), **how)

    @rule(
        sender=st.integers(0, 1), tag=st.integers(0, 2), where=per_rank, async_op=flags, thread=threads, interrupt=flags
    )
    def message(self, sender, tag, where, **how):
        kinds = ["recv", "send"] if sender else ["send", "recv"]
        self.issue(kinds, [[place] for place in where], tag * self.has("tags"), _copy_from(sender), **how)

    @rule(
        tag=st.integers(0, 2),
        where=per_rank,
        values=vectors,
        sends_own=flags,
        async_op=flags,
        thread=threads,
        interrupt=flags,
    )
    def exchange(self, tag, where, values, sends_own, **how):
        def apply(first, second):
            first[1][:], second[1][:] = second[0], first[0]

        # The members of one batch have no order, so they must not overlap.
        pairs = [[place, ("own", values)][:: -1 if own else 1] for place, own in zip(where, sends_own, strict=True)]
        self.issue(["exchange"] * 2, pairs, tag * self.has("tags"), apply, **how)

    @precondition(lambda self: self.unwaited)
    @rule(index=st.integers(0, 99), way=ways, elsewhere=flags, interrupt=flags)
    def wait(self, index, way, elsewhere, interrupt):
        number = self.unwaited.pop(index % len(self.unwaited))
        self.tell("wait", [(number, *each) for each in zip(way, elsewhere, interrupt, strict=True)])
        self.counts["waits"] += 1

    @precondition(lambda self: self.has("concurrent_p2p"))
    @rule(rounds=st.integers(1, 8))
    def chatter(self, rounds):
        """Another thread goes on with batches while the next rules run."""
        self.tell("chatter", [(rounds, next(self.numbers))] * 2)
        self.counts["operations"] += rounds

    @precondition(lambda self: not self.doomed and self.unwaited)
    @rule(rank=st.integers(0, 1), place=st.integers(0, 9), sticks=st.booleans(), countdown=st.integers(1, 6))
    def break_the_library(self, rank, place, sticks, countdown):
        choices = ["abort", "hook", "hook"]
        choices += ["handle"] * 2 * (not self.has("streams")) + ["register_work", "release_work"] * self.has("pinning")
        place = choices[place % len(choices)]
        # The specification has these return at once.
        polls = self.has("polling") or self.has("patient")
        is_prompt = polls or (place == "hook" and not self.model.get("blocking", True))
        sticks = sticks and not is_prompt and not self.has("streams")
        fault = place if place == "abort" else (place, sticks, countdown)
        self.tell("doom", [(fault if each == rank else None, 0.3 * sticks) for each in range(2)])
        self.doomed = True

    @precondition(lambda self: len(self.unwaited) > 5)
    @rule()
    def let_everything_end(self):
        self.settle()

    def settle(self):
        self.unwaited.clear()
        answers = self.tell("settle")
        for (error, wrong, matrix), expected in zip(answers, self.matrices, strict=True):
            assert self.doomed or not error, error
            assert wrong == []
            assert error or (self.doomed and self.has("streams")) or matrix == expected.tolist()
        return any(error for error, _, _ in answers)

    def has(self, trait):
        return bool(self.model.get(trait))

    def teardown(self):
        try:
            self.counts["failed groups"] += self.settle()
        finally:
            answers = self.tell("end")
        assert [broken for broken, _ in answers] == [[], []]
        self.counts.update({"programs": 1, "interrupts": sum(interrupts for _, interrupts in answers)})


def _accept(door):
    door.settimeout(180)
    return Connection(door.accept()[0].detach())


def _copy_from(rank):
    def apply(*views):
        views[1 - rank][0][:] = views[rank][0]

    return apply


@pytest.mark.filterwarnings("ignore:barrier.*using the device under current context")
@pytest.mark.parametrize("programs", [4, pytest.param(150, marks=pytest.mark.slow)], ids=["quick", "long"])
@pytest.mark.parametrize("model", [*MODELS, STREAMS])
def test_programs(model, programs):
    if model == STREAMS and (RELEASE < (2, 11) or not importlib.util.find_spec("c10dplug_sim")):
        pytest.skip("the stream model needs c10dplug-sim")
    counts = Counter()
    options = settings(
        max_examples=programs,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # A race does not shrink.
        suppress_health_check=list(HealthCheck),
    )
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        addresses = [f"{folder}/{rank}" for rank in range(2)]
        doors = [stack.enter_context(socket.create_server(each, family=socket.AF_UNIX)) for each in addresses]
        ranks = thread.submit(
            run_ranks,
            _serve,
            addresses,
            backend="gloo",
            env={"MODEL": model, "C10DPLUG_HANDLE_FAILURES": "1"},
            deadline=20 * programs + 180,
        )
        ours = [stack.enter_context(_accept(door)) for door in doors]
        for pipe in ours:
            stack.callback(pipe.send, None)
        machine = seed(model + os.environ.get("SEED", ""))(lambda: Program(model, ours, counts))
        run_state_machine_as_test(machine, settings=options)
    ranks.result()
    print(f"\n{model}: {dict(counts)}")
    assert counts["operations"] > programs
