"""Random programs on two real ranks, which mix declared limits, layouts, threads, ways of waiting, repeated calls,
callbacks, backward passes, interrupts and failing hooks.

The oracle runs each program in the order issued, which the framework promises wherever tensors overlap.
"""

import contextlib
import functools
import importlib
import itertools
import os
import random
import socket
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection
from typing import NamedTuple

import numpy
import pytest
import torch
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import demo
import models
import puppet
from c10dplug import hookimpl
from models import MODELS
from puppet import CALL_SECONDS, COLLECTIVES, OWN, WAYS, WIDTH, Call
from ranks import run_ranks

STREAMS = "dccl-wrapped"

MESSAGES = "message", "exchange"
LIST_FORMS = "all_gather", "reduce_scatter"
SPARE_ROUNDS = 20  # For as long as the programs have left something out.


class Drawn(NamedTuple):
    """A call of both ranks. `places` and the three after it have an entry for each rank."""

    kind: str
    root: int  # Or the sender.
    tag: int  # An index into the tags that the plugin allows.
    places: tuple
    async_op: tuple
    way: tuple
    interrupt: tuple
    callback: tuple = ()
    backward: bool = False


def per_rank(strategy):
    return st.tuples(strategy, strategy)


flags = per_rank(st.booleans())
threads = per_rank(st.sampled_from([None, None, 0, 1]))
ways = per_rank(st.sampled_from(list(WAYS)))
late_ranks = st.sampled_from([0, 1, None])
always, never = st.just((True, True)), st.just((False, False))
OWN_PLACES = tuple((layout, None) for layout in ("plain", *OWN))
SHARED = tuple(itertools.product(("row", "column"), range(4)))
ANYWHERE = OWN_PLACES * 2 + SHARED
CONTIGUOUS = ("plain", None), ("unaligned", None), ("row", 0), ("row", 1)


def arrangements(kind, places):
    """Yield the ways to place the tensors of a call. They have no order among them, so they must not overlap."""
    count = 3 if kind in LIST_FORMS else 2 if kind in ("coalesced", "exchange") else 1
    for chosen in itertools.product(places, repeat=count):
        shared = [place for place in chosen if place in SHARED]
        if len(set(shared)) == len(shared) and len({layout for layout, _ in shared}) <= 1:
            yield chosen


@functools.cache
def calls(kinds, places=ANYWHERE, way=(None,), async_op=flags, interrupt=flags):
    def of(kind):
        choices = list(arrangements(kind, places))  # Too many for `sampled_from` to describe.
        where = per_rank(st.sampled_from(range(len(choices))).map(lambda index: choices[index]))
        how = async_op, per_rank(st.sampled_from(way)), interrupt
        return st.tuples(st.just(kind), st.integers(0, 1), st.integers(0, 2), where, *how)

    return st.one_of(*map(of, kinds)).map(lambda fields: Drawn(*fields))


def bursts_of(*kinds):
    return st.lists(calls(kinds, CONTIGUOUS, async_op=always), min_size=2, max_size=5)


def with_callbacks(places, inner):
    call = calls(COLLECTIVES, places, async_op=always, interrupt=never)  # An interrupt could lose the work.
    parts = st.tuples(call, st.lists(inner, min_size=1, max_size=2), st.booleans())
    return parts.map(lambda drawn: drawn[0]._replace(callback=drawn[1], backward=drawn[2]))


def in_callbacks(places, *, messages):
    """A callback that waits for the future of a message lets later ones pass, so none does here."""
    nested = with_callbacks(places, calls(COLLECTIVES, places, ("wait", "future"), interrupt=never))
    choices = [calls(COLLECTIVES, places, (None, *WAYS), interrupt=never), nested]
    choices += [calls(MESSAGES, places, (None, "wait", "drop"), interrupt=never)] * messages
    return either(*choices)


def either(*strategies):
    """Unlike `one_of`, this gives each the same chance, however many branches it has."""
    return st.sampled_from(range(len(strategies))).flatmap(lambda index: strategies[index])


def chains(*, are_slow):
    """Slow callbacks run side by side, and only their collectives keep an order."""
    heads = with_callbacks(ANYWHERE, in_callbacks(ANYWHERE, messages=not are_slow))
    return st.tuples(st.lists(heads, min_size=2, max_size=3), st.just(are_slow))


def hooks():
    """A future, a collective that it may defer, a message that is likely to overlap that, and then anything.

    The messages of a hook need not wait for its callbacks, so those keep off the matrix.
    """
    head = with_callbacks(ANYWHERE, in_callbacks(OWN_PLACES, messages=False))
    first = st.tuples(head, calls(COLLECTIVES, SHARED, async_op=always), calls(MESSAGES, SHARED))
    return st.tuples(first, st.lists(either(calls(COLLECTIVES), calls(MESSAGES), head), max_size=3))


def limits_of(model, first_seed):
    """Yield what the plugin declares in each program. Every other one has no limit, or no call would go alone.

    Hypothesis does not draw these, since its programs mostly begin alike.
    """
    choices = {
        "max_count": [16, 19, 64],
        "alignment": [16, 64, 256],
        "dtypes": [(torch.uint8, torch.float32)],
        "eager_bytes": [64, 4096],
    }
    if model.get("tags"):
        choices["max_tag"] = [1000, 2**15 - 1, 2**16 - 1]  # The last spares one for the framework.
    if model.get("polling") or not any(map(model.get, ("concurrent_p2p", "interruptible", "patient"))):
        choices["single_thread"] = ["communicator"]
    dice = random.Random(first_seed)
    while True:
        limits = {name: dice.choice(values) for name, values in choices.items() if dice.random() < 0.5}
        if "max_count" in limits:
            limits.pop("eager_bytes", None)
        yield limits
        yield {}


def apply(kind, root, views):
    """The oracle. `views` has the tensors of each rank."""
    first, second = views
    if kind in ("sum", "max", "coalesced"):
        for mine, theirs in zip(first, second, strict=True):
            mine[:] = theirs[:] = numpy.maximum(mine, theirs) if kind == "max" else mine + theirs
    elif kind in ("broadcast", "message"):
        views[1 - root][0][:] = views[root][0]
    elif kind == "exchange":
        first[1][:], second[1][:] = second[0], first[0]
    elif kind == "all_gather":
        for rank in range(2):
            first[1 + rank][:] = second[1 + rank][:] = views[rank][0]
    else:
        for rank in range(2):
            views[rank][0][:] = first[1 + rank] + second[1 + rank]


def register_plugins():
    models.register_plugins()
    if os.environ["MODEL"] == STREAMS:
        kit = importlib.import_module("dccl_wrapped").Communicator
        stock = kit.all_reduce

        @hookimpl
        def all_reduce(self, tensor, op, async_op):
            models.strike("all_reduce", None, "hook")
            return stock(self, tensor, op, async_op)

        kit.all_reduce = all_reduce


def _serve(rank, addresses):
    puppet.serve(rank, Client(addresses[rank]))


class Program(RuleBasedStateMachine):
    def __init__(self, model, limits, pipes, counts):
        super().__init__()
        self.model, self.pipes, self.counts = MODELS.get(model, {"streams": True}), pipes, counts
        self.matrices = [numpy.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH) * (1 - 2 * rank) for rank in range(2)]
        self.numbers, self.unwaited, self.doomed = iter(range(10, 10**6)), [], False
        self.script, self.random = [], numpy.random.default_rng(0)
        self.name, self.limits, self.chatter_tags = model, limits, itertools.count(2)

    @initialize(hook=hooks(), call=calls(("sum",), (("plain", None),), async_op=never))
    def begin(self, hook, call):
        """Hypothesis leaves rules out of a program, and the few of the quick form must not all miss these two."""
        note(f"limits: {(limits := next(self.limits))}")
        self.tags = [0, 1, min(limits.get("max_tag", 2**31), 2**16 - 2)] if self.has("tags") else [0] * 3
        self.tell("begin", [(self.name, limits, matrix.tolist()) for matrix in self.matrices])
        self.counts.update([*limits, *["programs with limits"] * bool(limits)])
        self.backward(hook, False, (None, None), 1)
        self.loop([call], 3, True, (None, None))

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
        layout, index = place
        if layout in OWN:
            return self.random.integers(-99, 99, WIDTH)
        return self.matrices[rank][index] if layout == "row" else self.matrices[rank][:, index]

    def predict(self, drawn):
        """Let the oracle make a call, but not those of its callback. Return it as each rank has to make it."""
        views = [[self.view(rank, place) for place in drawn.places[rank]] for rank in range(2)]
        tensors = [list(zip(drawn.places[rank], views[rank], strict=True)) for rank in range(2)]
        places = [[(p[0], view.tolist()) if p[0] in OWN else p for p, view in each] for each in tensors]
        apply(drawn.kind, drawn.root, views)
        number, pair = next(self.numbers), []
        tag = self.tags[drawn.tag] if drawn.kind in MESSAGES else drawn.root
        for rank in range(2):
            kind = drawn.kind if drawn.kind != "message" else "send" if rank == drawn.root else "recv"
            expected = [view.tolist() if place[0] in OWN else None for place, view in tensors[rank]]
            how = drawn.async_op[rank], drawn.way[rank], drawn.interrupt[rank]
            pair.append(Call(number, kind, places[rank], tag, expected, *how, [], drawn.backward))
        if None in drawn.way:
            self.unwaited.append(number)
        first, second = ([layout in ("strided", "column") for layout, _ in each] for each in drawn.places)
        self.counts["operations"] += 1
        self.counts["lists whose strides differ" if drawn.kind in LIST_FORMS else "other strides that differ"] += (
            first != second
        )
        return pair

    def predict_callback(self, drawn, pair):
        for inner in drawn.callback:
            for call, own in zip(pair, self.predict_callback(inner, self.predict(inner)), strict=True):
                call.callback.append(own)
        return pair

    def issue(self, form, pairs, thread, late=None, choices=((), ())):
        own = [[pair[rank] for pair in pairs] for rank in range(2)]
        self.tell("issue", [(form, own[rank], thread[rank], rank == late, *choices[rank]) for rank in range(2)])

    @rule(call=calls(("sum", "max")), thread=threads)
    def all_reduce(self, call, thread):
        self.issue("in turn", [self.predict(call)], thread)

    @rule(call=calls((*LIST_FORMS, "coalesced", "broadcast")), thread=threads)
    def other_collective(self, call, thread):
        self.issue("in turn", [self.predict(call)], thread)

    @rule(call=calls(("message",)), thread=threads)
    def message(self, call, thread):
        self.issue("in turn", [self.predict(call)], thread)

    @rule(call=calls(("exchange",)), thread=threads)
    def exchange(self, call, thread):
        self.issue("in turn", [self.predict(call)], thread)

    @rule(
        body=st.lists(
            calls(("sum", "message", *LIST_FORMS), CONTIGUOUS, (*WAYS, "wait", None)), min_size=1, max_size=2
        ),
        times=st.integers(3, 5),
        is_quiet=st.sampled_from([True, True, False]),
        thread=threads,
    )
    def loop(self, body, times, is_quiet, thread):
        """A repeated call gets a plan, and on a quiet group it needs no operation."""
        if is_quiet:
            self.settle()
        self.issue("in turn", [self.predict(call) for call in body * times], thread)

    @rule(
        body=either(bursts_of("sum", "max", "broadcast", *LIST_FORMS), bursts_of("message")),
        times=st.integers(2, 4),
        waited=st.integers(0, 5),
        way=ways,
        thread=threads,
    )
    def burst(self, body, times, waited, way, thread):
        """Repeated calls that are in flight together. The first few are waited for in order."""
        self.settle()
        for _ in range(times):
            self.issue("in turn", pairs := [self.predict(call) for call in body], thread)
            for index, (call, _) in enumerate(pairs):
                self.unwaited.remove(call.number)
                self.tell("wait", [(call.number, "wait" if index < waited else each, False, False) for each in way])

    @rule(chain=chains(are_slow=False) | chains(are_slow=True), is_plain=st.booleans(), thread=threads, late=late_ranks)
    def callbacks(self, chain, is_plain, thread, late):
        """With `is_plain`, the late rank makes the same calls one after another, with no callback."""
        heads, are_slow = chain
        pairs = [self.predict(head) for head in heads]
        pairs = [self.predict_callback(head, pair) for head, pair in zip(heads, pairs, strict=True)]
        self.issue("callbacks", pairs, thread, late, [(is_plain and rank == late, are_slow) for rank in range(2)])

    @rule(hook=hooks(), is_plain=st.booleans(), thread=threads, late=late_ranks)
    def backward(self, hook, is_plain, thread, late):
        pairs = [self.predict_callback(call, self.predict(call)) for call in itertools.chain(*hook)]
        self.issue("hook", pairs, thread, late, [(is_plain and rank == late,) for rank in range(2)])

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
        self.tell("chatter", [(rounds, next(self.chatter_tags))] * 2)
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
        if not self.script:
            return
        try:
            self.counts["failed groups"] += self.settle()
        finally:
            answers = self.tell("end")
        assert [broken for broken, _ in answers] == [[], []]
        self.counts["programs"] += 1
        for _, counts in answers:
            self.counts.update(counts)


def _accept(door):
    door.settimeout(180)
    return Connection(door.accept()[0].detach())


def _can_go_alone(model):
    """A lone call runs on the program's thread and memory, with no hook before it and none to poll it."""
    return model.get("interruptible") and not model.get("polling")


def _left_out(model, counts):
    """Return what the programs so far should have done, and have not."""
    wanted = ["lists whose strides differ", "calls in backward passes"]
    if model != STREAMS:  # Its futures are complete at once.
        wanted += ["programs with limits", "calls in callbacks", "deferred collectives", "deferred messages"]
    wanted += ["lone calls"] if model == STREAMS or _can_go_alone(MODELS[model]) else []
    wanted += ["lone calls with lists", "lone messages"] if MODELS.get(model, {}).get("gathering") else []
    return [name for name in wanted if not counts[name]]


@pytest.mark.filterwarnings("ignore:barrier.*using the device under current context")
@pytest.mark.parametrize(
    ("rounds", "programs", "steps"),  # After ten programs of a round, Hypothesis mostly varies those that it has.
    [pytest.param(1, 3, 20, id="quick"), pytest.param(5, 10, 40, id="long", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("model", [*MODELS, STREAMS])
def test_programs(model, rounds, programs, steps):
    if model == STREAMS and demo.UNAVAILABLE:
        pytest.skip(demo.UNAVAILABLE)
    counts, first_seed = Counter(), model + os.environ.get("SEED", "")
    limits = limits_of(MODELS[model], first_seed) if model in MODELS else itertools.repeat({})
    options = settings(
        max_examples=programs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # A race does not shrink.
        suppress_health_check=list(HealthCheck),
    )
    if model == STREAMS:
        demo.build()  # Before the ranks are waited for.
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        addresses = [f"{folder}/{rank}" for rank in range(2)]
        doors = [stack.enter_context(socket.create_server(each, family=socket.AF_UNIX)) for each in addresses]
        ranks = thread.submit(
            demo.run_on_demo if model == STREAMS else run_ranks,
            _serve,
            addresses,
            backend="gloo",
            env={"MODEL": model, "C10DPLUG_HANDLE_FAILURES": "1", "DEMO_STRESS": "1"},
            deadline=20 * rounds * programs + 180,
        )
        ours = [stack.enter_context(_accept(door)) for door in doors]
        for pipe in ours:
            stack.callback(pipe.send, None)
        for number in range(rounds + SPARE_ROUNDS):
            machine = seed(f"{first_seed} {number}")(lambda: Program(model, limits, ours, counts))
            run_state_machine_as_test(machine, settings=options)
            if number + 1 >= rounds and not _left_out(model, counts):
                break
    ranks.result()
    print(f"\n{model}: {dict(sorted(counts.items()))}")
    assert not _left_out(model, counts)
    assert model == STREAMS or _can_go_alone(MODELS[model]) or not counts["lone calls"]
