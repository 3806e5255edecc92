"""The whole contract between c10dplug and a plugin.

A plugin is the module, or the object, that its entry point names. It implements the process hooks. Its
*communicator*, one object per process group, implements the others. Mark each with ``@c10dplug.hookimpl``.

**Tensors.** Hooks get validated, contiguous, one-dimensional tensors on the backend's device, detached from autograd.
Ranks are ranks in the group. No tensor is empty, except in ``all_to_all`` and ``reduce_scatter_uneven``.
Inputs must be left unchanged, and never overlap outputs, except in ``all_gather``. Reductions get only the declared
``dtypes`` and ``reduce_ops``. Hooks that just copy get one of ``dtypes``, or ``torch.uint8`` in place of any other.

**Completion.** With ``blocking=True`` a data hook returns when it is finished, and the framework makes it asynchronous.
Otherwise it starts the transfer and returns a ``Handle``, without waiting for a peer, because the user's thread may
call it. If the transfer is over already it may return ``c10dplug.FINISHED``, a handle that is neither polled nor waited
for. A blocking hook that returns a handle is an error. With ``streams=True``, "finished" means that later work on the
current stream sees the result. An exception from a data hook or a handle fails the group.

**Declining.** A collective hook may return ``NotImplemented`` before it has sent anything, and the framework then
derives that call from the other hooks. Every rank must decide alike.

**Threads.** Without ``single_thread``, any thread may call a hook or construct a communicator.
Collectives come one at a time, in the order issued,
each after the one before has finished (in a batch, or with ``collectives_in_flight``: has been called). Unless
the plugin is ``thread_safe``, no two data, coalescing or ``poll`` hooks of a communicator run at once. No signal
handler runs inside a hook. ``abort``, ``get_error``, ``Handle.wait``, a ``poll`` that takes ``seconds``, and the work
and memory hooks are outside that rule: they can be called at any moment, also while a data hook is blocked.

**Arguments.** A hook names the parameters of its specification, without defaults. ``async_op`` and ``signature`` may be
left out, as may ``tag`` without the ``tags`` capability. Later versions of the specification add only optional
parameters.

**Signatures.** ``signature`` is ``c10dplug.SIGNATURE_BYTES`` bytes that stand for the user's call: its kind, sequence
number, count, root, dtype and op, or a message's count and dtype. Ranks that agree have the same. A library that can
carry it to the peers should compare it, and raise ``c10dplug.Disagreement({global_rank: signature, ...})``. Derived
collectives do that themselves. A collective of empty tensors becomes a ``barrier`` with its own signature.

**Versions.** Every plugin has the same hooks and duties. ``spec_version`` only lets an older c10dplug refuse a plugin
that was written for a newer one. ``1`` is accepted, and means the same as ``2``.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Protocol, runtime_checkable

import pluggy
import torch
import torch.distributed as dist

SPEC_VERSION = 2

hookspec = pluggy.HookspecMarker("c10dplug")
hookimpl = pluggy.HookimplMarker("c10dplug")
"""The decorator that marks a function or a method as a hook."""


class ReduceOp(enum.Enum):
    """How a reduction combines the ranks' values. torch's ``PREMUL_SUM`` arrives as ``SUM``, already multiplied."""

    SUM = "sum"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    BAND = "band"
    BOR = "bor"
    BXOR = "bxor"

    __hash__ = object.__hash__  # Enum's own hash runs Python code, and these are looked up on every call.


@dataclass(frozen=True, kw_only=True)
class BackendInfo:
    """What a backend does on one device type."""

    spec_version: int
    """The version of this specification that the plugin was written for. Write the number, ``2``."""

    device: str
    """The device type of the tensors, such as ``"cpu"`` or ``"cuda"``."""

    communicator: type
    """The class with the group's hooks. It is called with a ``GroupContext``, unless the plugin has
    ``create_communicator``."""

    blocking: bool
    """Whether data hooks return when finished, instead of returning a ``Handle``."""

    dtypes: Collection[torch.dtype] = (
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.int8,
        torch.uint8,
        torch.int32,
        torch.int64,
    )
    """The dtypes that the reduction hooks get right. The framework fills in the others."""

    reduce_ops: Collection[ReduceOp] = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX)
    """The ops that the reduction hooks get right. The framework fills in the others, and also ``AVG`` of integers,
    whose sum need not fit their dtype."""

    tags: bool = False
    """Whether ``send`` and ``recv`` match on tags from 0 to 2**31 - 1, or to ``max_tag``. Without it the user's tags
    are refused, and derived operations get a second communicator."""

    any_source: bool = False
    """Whether ``recv`` takes ``peer=None``."""

    concurrent_p2p: bool = False
    """Whether a pending send or receive holds up no other message and no collective. Without it they all take turns,
    in the order issued. A blocking plugin needs ``thread_safe`` for this, and cannot also coalesce."""

    thread_safe: bool = False
    """Whether data hooks of one communicator may run at once, on several threads."""

    interruptible: bool = False
    """Whether ``abort`` promptly ends every collective that is in progress, and every send and receive that names its
    peer. The thread that waits for an operation then runs it itself. The framework calls ``abort`` on a timeout too,
    and lets no call raise before those calls have ended. Without it, and without streams, hooks get a storage that the
    program can do without: a copy, unless the tensor is all of a CPU storage that torch allocated."""

    collectives_in_flight: int = 1
    """How many collectives may be unfinished at once. Their hooks are still called in the order issued, and never with
    tensors that an unfinished one uses. Users see them end in that order. More than 1 needs
    ``blocking=False``."""

    single_thread: Literal["communicator", "process"] | None = None
    """One thread of the framework's then constructs the communicator, calls every hook and ``Handle.wait``, and frees
    it: a thread for each communicator, or one for all of the process. Nothing can end a call that blocks it, so
    ``concurrent_p2p`` and ``interruptible`` need a ``poll`` without ``seconds``. It excludes ``streams`` and
    ``thread_safe``."""

    max_count: int | None = None
    """The most elements that a tensor of a hook may have, such as ``2**31 - 1``. Larger calls are cut into pieces. A
    receive from any rank cannot be cut, and is refused."""

    alignment: int = 1
    """A power of two. Every tensor of a hook starts at a multiple of this many bytes; others go through a copy. The
    blocks inside a tensor follow each other with no padding."""

    max_tag: int | None = None
    """The highest tag of the library. The framework keeps its own messages within it, and refuses a higher one when
    the call is made, so the group stays usable. Above 32,767 it reserves this tag for itself."""

    eager_bytes: int = 0
    """Set it if a receive may be longer than its message. The first message of a derived collective to a peer, which
    begins with the ``signature``, then has up to this many bytes, and spares a second message if the payload fits. It
    excludes ``max_count``."""

    streams: bool = False
    """Whether the device has real streams. Hooks then run on the caller's thread, must not wait for the device, and
    enqueue after the current stream, which for an asynchronous operation is one of the framework's. The operation's
    device is current, for a barrier too."""

    connects_lazily: bool = False
    """Whether the first collective, or the first message to or from a peer, may block the host while the library
    connects. Such a call is made on a helper thread, with the caller's stream current, and is left behind if it sticks.
    It needs ``streams``."""

    sharing_variables: Mapping[str, str] | None = None
    """Environment variables with which the library lets several ranks use one device. ``{rank}`` in a value stands for
    the global rank. Only ``--share-device`` of ``conform`` and ``bench`` sets them."""

    variables: Sequence[str] | None = None
    """How the names of the environment variables that configure the library begin, such as ``"FI_"``. Reports show
    their values."""

    symmetric_memory: object = None
    """A module or an object with the symmetric memory hooks. With ``streams``, the communicator also needs
    ``put_signal``, ``wait_signal`` and ``abort``."""

    exports: Collection[str] = ()
    """Attributes of the communicator that users reach through ``backend_of``, such as ``register_mem_pool``. List
    ``suspend``, ``resume`` and ``memory_stats`` here, and they answer torch's methods of those names."""

    rank_imports: Sequence[str] = ()
    """Modules that make the device exist. They are imported in every process that creates a group of the backend."""

    note: str = ""
    """A line for ``c10dplug list``, such as why the backend runs in a slower way here."""


@dataclass(frozen=True, kw_only=True)
class GroupContext:
    """The group that a communicator is made for."""

    store: dist.Store
    """A key-value store for rendezvous. It is the communicator's own, and starts empty."""

    rank: int
    size: int

    global_ranks: Sequence[int]
    """The rank in the default group of each member."""

    hosts: Sequence[str] = ()
    """The name of each member's host. Ranks have the same if they share a machine, its name and its network, or if
    ``C10DPLUG_HOST`` gives them the same. The framework always fills it in."""

    name: str
    """The group's name in torch."""

    device: torch.device
    """The device. It has an index if the user bound the group with ``device_id``: connect at once in that case."""

    timeout: timedelta
    """The time allowed for connecting, at most 20 days. The framework times operations itself, and the user can extend
    their limit."""

    options: Any = None
    """The user's ``pg_options``."""

    current_timeout: Callable[[], float] | None = None
    """Returns the group's timeout in seconds, which follows ``set_timeout``. It is for a wait that the framework cannot
    time, such as one at exit. The framework always fills it in."""


class Handle(Protocol):
    """A transfer in progress. A ``torch.distributed.Work`` of a native backend is one."""

    def wait(self) -> object:
        """Return when the transfer is finished, and raise if it failed. Called once, in any order of the handles.

        For a send or a receive that can be long after the hook: of those that the program is not waiting for, only the
        six oldest in each direction are waited for. A library that needs this call to move data should have ``poll``.

        With ``streams=True``, order the current stream after the transfer instead of blocking. The handle of a receive
        from any source returns the sender's rank, so it cannot be ``FINISHED``.
        """


class _Finished:
    def wait(self) -> None:
        pass


FINISHED: Handle = _Finished()
"""The handle that a hook may return if its transfer is over already. It is neither polled nor waited for."""


@runtime_checkable
class Allocator(Protocol):
    """What ``mem_allocator`` returns on a device that has no memory pools."""

    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a one-dimensional tensor. Its memory is freed with its storage, which may outlive the group."""

    def owns(self, tensor: torch.Tensor) -> bool:
        """Say whether the tensor, or the tensor that it is a view of, came from ``allocate``."""

    def live_bytes(self) -> int:
        """Count the bytes that are allocated and not yet freed."""


class ProcessHooks:
    """Hooks of the plugin itself."""

    @hookspec(firstresult=True)
    def describe_backend(self) -> BackendInfo | Sequence[BackendInfo]:
        """Say what the backend does. Required. It must work without the hardware.

        Return one ``BackendInfo`` per device type, the preferred one first. A group serves one device type: the one
        that the user names, or else the first that can run here.
        """

    @hookspec(firstresult=True)
    def unavailable_reason(self, device: str) -> str | None:
        """Say why the backend cannot run here on this device type, or return ``None`` if it can."""

    @hookspec(firstresult=True)
    def library_version(self, device: str) -> str:
        """Name the library and its version, for reports. Called only if the backend can run."""

    @hookspec(firstresult=True)
    def delegate(self, context: GroupContext) -> object:
        """Return another plugin, or its name, to serve this group and its subgroups instead, or else ``None``.

        Every member must decide alike. The group keeps this plugin's name, and has the other's ``BackendInfo`` and
        communicator for the same device type, but no symmetric memory. ``context`` has no store.
        """

    @hookspec(firstresult=True)
    def create_communicator(self, context: GroupContext) -> object:
        """Connect to the other ranks, and return an instance of ``BackendInfo.communicator``.

        Called on every member of a new group. Without this hook the class is called with the context.
        """


class SymmetricMemoryHooks:
    """Hooks of ``BackendInfo.symmetric_memory``. Both are required, and any thread may call them, also with no group.

    Each returns a flat ``uint8`` tensor with a storage of its own. Tie the memory or the mapping to that storage, not
    to the tensor. A block has to stay valid while any living rank has a storage over it and, with ``streams``, until
    the work enqueued by then has run. They may leave out ``device``.
    """

    @hookspec(firstresult=True)
    def allocate_symmetric(self, nbytes: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
        """Return a block of ``nbytes``, which is never 0, and a token."""

    @hookspec(firstresult=True)
    def map_symmetric(self, token: bytes, nbytes: int, device: torch.device) -> torch.Tensor:
        """Map the block that another rank allocated, so that kernels here read and write it.

        Its owner holds it during the call. A token may be mapped many times, by the members of several groups.
        """


class ObserverHooks:
    """The hook of a plugin in the entry-point group ``c10dplug.observers``."""

    @hookspec(firstresult=True)
    def create_observer(
        self, context: GroupContext, all_gather: Callable[[torch.Tensor, torch.Tensor], None]
    ) -> object:
        """Return an object whose ``wrapper=True`` hooks watch one group.

        It can wrap the collectives, native or derived, with the user's dtypes and ops, and the work and lifecycle
        hooks. From inside a collective's wrapper, ``all_gather(output, input)`` exchanges data unobserved. An
        exception from a collective's wrapper fails the group. Observed collectives are not coalesced.
        """


class GroupHooks:
    """Hooks of a communicator. Either ``all_gather``, or ``send`` with ``recv``, is required."""

    # Collectives. `async_op` is False when the caller waits at once.

    @hookspec(firstresult=True)
    def all_reduce(self, tensor: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes) -> Handle | None:
        """Replace ``tensor`` by its reduction over all ranks. Every rank must get the same bits."""

    @hookspec(firstresult=True)
    def broadcast(self, tensor: torch.Tensor, root: int, async_op: bool, signature: bytes) -> Handle | None:
        """Copy the root's ``tensor`` into that of every other rank."""

    @hookspec(firstresult=True)
    def reduce(self, tensor: torch.Tensor, op: ReduceOp, root: int, async_op: bool, signature: bytes) -> Handle | None:
        """Replace the root's ``tensor`` by the reduction over all ranks, and leave the others unchanged."""

    @hookspec(firstresult=True)
    def all_gather(self, output: torch.Tensor, input: torch.Tensor, async_op: bool, signature: bytes) -> Handle | None:
        """Fill ``output`` with every rank's ``input``, in rank order.

        ``input`` may be exactly this rank's block of ``output``.
        """

    @hookspec(firstresult=True)
    def reduce_scatter(
        self, output: torch.Tensor, input: torch.Tensor, op: ReduceOp, async_op: bool, signature: bytes
    ) -> Handle | None:
        """Reduce ``input``, which has one equal block per rank, and put this rank's block in ``output``."""

    @hookspec(firstresult=True)
    def all_to_all(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        async_op: bool,
        signature: bytes,
    ) -> Handle | None:
        """Send block ``r`` of ``input`` to rank ``r``, and receive block ``r`` of ``output`` from it.

        The splits give each block's length in elements. They may be unequal or zero, and differ between ranks.
        """

    @hookspec(firstresult=True)
    def gather(
        self, output: torch.Tensor | None, input: torch.Tensor, root: int, async_op: bool, signature: bytes
    ) -> Handle | None:
        """Fill the root's ``output`` with every rank's ``input``, in rank order. Elsewhere ``output`` is ``None``."""

    @hookspec(firstresult=True)
    def scatter(
        self, output: torch.Tensor, input: torch.Tensor | None, root: int, async_op: bool, signature: bytes
    ) -> Handle | None:
        """Fill rank ``r``'s ``output`` with block ``r`` of the root's ``input``. Elsewhere ``input`` is ``None``."""

    @hookspec(firstresult=True)
    def barrier(self, async_op: bool, signature: bytes) -> Handle | None:
        """Finish on no rank before every rank has called it."""

    # Uneven forms. Without these, each is one broadcast or reduce for each rank. All ranks have the same `counts`.

    @hookspec(firstresult=True)
    def all_gather_uneven(
        self, tensor: torch.Tensor, counts: Sequence[int], async_op: bool, signature: bytes
    ) -> Handle | None:
        """``tensor`` has a block of ``counts[r]`` elements for each rank ``r``, and this rank's is filled in. Fill in
        the others.
        """

    @hookspec(firstresult=True)
    def reduce_scatter_uneven(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        counts: Sequence[int],
        op: ReduceOp,
        async_op: bool,
        signature: bytes,
    ) -> Handle | None:
        """Reduce ``input``, which has a block of ``counts[r]`` elements for each rank ``r``, and put this rank's block
        in ``output``.
        """

    # Point to point

    @hookspec(firstresult=True)
    def send(self, tensor: torch.Tensor, peer: int, tag: int, signature: bytes) -> Handle | None:
        """Send ``tensor`` to ``peer``, which is never this rank.

        Messages with one peer and tag arrive in the order sent. A send may stay unfinished until the peer receives:
        the framework orders the messages of a batch so that this cannot deadlock.
        """

    @hookspec(firstresult=True)
    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int, signature: bytes) -> Handle | int | None:
        """Fill ``tensor`` with the next message from ``peer``.

        With ``any_source``, ``peer`` may be ``None``. The hook if it blocks, or else its handle, then returns the
        sender's rank.
        """

    # Settings of one call

    @hookspec(firstresult=True)
    def configure(self, config: Mapping[str, Any] | None) -> None:
        """Take the ``config`` that the user gave a collective, which torch allows from 2.16.

        It is called before that collective's first data hook, and with ``None`` when that has returned. Without this
        hook a ``config`` is ignored, as on stock Gloo.
        """

    # Progress

    @hookspec(firstresult=True)
    def poll(self, handle: Handle, seconds: float) -> bool:
        """Say whether a transfer has finished or failed.

        With this hook, ``Handle.wait`` is called only after it has said so, and no thread can be stuck in the library.
        It needs ``blocking=False`` and no streams. Without it a handle is never polled, whatever methods it has.

        Leave out ``seconds`` if the library can only test. The hook must then return at once, and one thread polls
        all the transfers of a group. After an abort, the buffers of a transfer are kept until this says that it has
        ended or, if the plugin is ``interruptible``, until ``shutdown`` has returned.

        Take ``seconds`` if the library moves data by itself and can wait with a limit. The hook then waits up to that
        long, which is 0 for ``is_completed()``. It is called like ``Handle.wait``: on the thread that wants the
        result, and beside other hooks. After an abort, the buffers are kept until it says that the transfer has ended.
        """

    # Coalescing

    @hookspec(firstresult=True)
    def supports_coalescing(self) -> bool:
        """Say whether ``start_coalescing`` and ``end_coalescing`` work. Asked once; without this hook, ``False``."""

    @hookspec(firstresult=True)
    def start_coalescing(self) -> None:
        """Begin a batch. Batches do not nest, and one thread makes all the calls of a batch.

        The data hooks that follow must not block, even with ``blocking=True``, and may return ``None``.
        """

    @hookspec(firstresult=True)
    def end_coalescing(self) -> Handle | None:
        """Run the batch so that all its members make progress together, and finish like a data hook.

        Also called when a member has raised.
        """

    # Memory

    @hookspec(firstresult=True)
    def mem_allocator(self) -> object:
        """Return what the device's memory pool takes (``torch.cuda.MemPool``), or an ``Allocator`` if it has none."""

    @hookspec(firstresult=True)
    def allocate_tensor(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return a one-dimensional tensor in memory that suits the library. Not needed with an ``Allocator``."""

    @hookspec(firstresult=True)
    def supports_tensor_alloc(self, device: torch.device) -> bool:
        """Say whether ``allocate_tensor`` works on this hardware. Without this hook, ``True``."""

    # Signals. Only symmetric memory on a device with streams needs these. `abort` must end their waits.

    @hookspec(firstresult=True)
    def put_signal(self, word: torch.Tensor) -> None:
        """Enqueue on the current stream: wait until ``word`` is 0, and set it to 1.

        ``word`` is one ``int32`` in a peer's block. Whoever sees the 1 must also see the stream's earlier writes.
        """

    @hookspec(firstresult=True)
    def wait_signal(self, word: torch.Tensor) -> None:
        """Enqueue on the current stream: wait until ``word`` is not 0, and set it to 0.

        ``word`` is in this rank's own block. Later work on the stream must see what came before the peer's signal.
        """

    # Work. These may leave out any parameter.

    @hookspec
    def register_work(self, work: object, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Note an asynchronous operation, once, as it is issued: pin its buffers, for example.

        The tensors are the user's, before staging. ``work`` is a hashable token. The framework keeps the tensors alive
        and deals with torch's work registry, so most plugins need neither work hook. An exception fails the group.
        """

    @hookspec
    def release_work(self, work: object) -> None:
        """Undo ``register_work``, once, also after a failure.

        It fires when the data hooks are done with the tensors, which is before a successful ``wait()`` returns. With
        ``streams=True`` it fires at a ``wait()`` on the issuing stream, or else soon after the device is done.
        """

    # Lifecycle

    @hookspec(firstresult=True)
    def abort(self) -> None:
        """Make the calls and handles in progress raise, as far as the library can. Called at most once.

        It follows the user's abort, a timeout, or an error on any rank; with ``streams``, only if the program handles
        failures. The user's waits raise whether or not it succeeds, and the buffers of a call that stays stuck are kept
        alive.
        """

    @hookspec(firstresult=True)
    def shutdown(self) -> None:
        """Free the communicator. Called at most once, after ``abort`` too, when no data hook is in progress."""

    @hookspec(firstresult=True)
    def get_error(self) -> str | None:
        """Describe an error that the library met in the background, which fails the group, or return ``None``.

        Polled several times a second while operations are pending, and not again before it has returned.
        """

    @hookspec(firstresult=True)
    def split(self, ranks: Sequence[int], context: GroupContext | None) -> object:
        """Return the communicator of a subgroup, for ``split_group``. Without it, one is created afresh.

        Every rank of this group calls it, and subgroups are disjoint. ``ranks`` lists the caller's subgroup as ranks of
        this group. A rank that joins none gets ``context=None`` and returns ``None``.
        """
