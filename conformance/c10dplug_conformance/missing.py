"""The forms of operations that a backend lacks, and the cases that cannot do without them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping

from .catalog import all_cases
from .kit import internals
from .kit.call import Call
from .kit.operations import OPERATIONS
from .kit.rank import Rank
from .model import CORE, Case
from .pool.job import Job
from .pool.launcher import Launcher
from .pool.pool import CannotJoinError, Pool
from .target import Target

FUTURES = "get_future"
#: It cannot pass without futures, as no case of the core can without its form.
CASE_OF_FUTURES = "WORK-2[all_reduce-future]"
#: The method of c10d::Backend that each form reaches, under its name up to torch 2.13.
_FORMS = {
    "allreduce": "all_reduce functional.all_reduce functional.all_reduce_",
    "allreduce_coalesced": "all_reduce_coalesced managed.all_reduce functional.all_reduce_coalesced "
    "functional.all_reduce_coalesced_",
    "broadcast": "broadcast functional.broadcast functional.broadcast_",
    "reduce": "reduce",
    "allgather": "all_gather",
    "_allgather_base": "all_gather_into_tensor functional.all_gather_into_tensor_out",
    "allgather_coalesced": "all_gather_coalesced",
    "allgather_into_tensor_coalesced": "managed.all_gather functional.all_gather_into_tensor "
    "functional.all_gather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "managed.reduce_scatter functional.reduce_scatter_tensor "
    "functional.reduce_scatter_tensor_out functional.reduce_scatter_tensor_coalesced",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single functional.all_to_all_single",
    "gather": "gather",
    "gather_single": "gather_single",
    "scatter": "scatter",
    "barrier": "barrier",
    "send": "send_recv batch_isend_irecv",
}
METHODS = {
    form: f"Backend::{internals.RENAMED_METHODS.get(method, method)}"
    for method, forms in _FORMS.items()
    for form in forms.split()
} | {FUTURES: "Work::getFuture"}

# torch's C++ reports a missing method as a plain RuntimeError.
_UNSUPPORTED = re.compile(r"not support|not (yet )?implement|unsupported|unimplemented|no backend type", re.IGNORECASE)
#: A bare "not implemented" may as well be about a dtype of a method that is there.
_NAMES_A_METHOD = re.compile(r"reduce|gather|scatter|all.?to.?all|broadcast|barrier|send|recv|future|coalesc", re.I)
_PROBE_SECONDS = 10
_MOST_HANGS = 2


def try_form(rank: Rank, form: str) -> str | None:
    """In a rank: the error, if it says that the backend has no such call."""
    call = Call(rank, "all_reduce" if form == FUTURES else form, shape=(4,))
    works = call.start() if form == FUTURES else []
    try:
        works[0].get_future() if works else call.run()
    except Exception as error:
        if not (isinstance(error, NotImplementedError) or _UNSUPPORTED.search(str(error))):
            raise
        return str(error).strip().partition("\n")[0] or type(error).__name__
    finally:
        call.wait(works)
    return None


def find_missing(launcher: Launcher, target: Target) -> dict[str, str]:
    """The error of each form that is missing. One that fails in any other way is left to its cases."""
    forms = [op.name for op in OPERATIONS.values() if op.name.needs <= target.capabilities]
    plain = next(case for case in all_cases().values() if case.clause.id == CORE)
    errors, hangs = {}, 0
    with contextlib.closing(Pool(launcher, target)) as pool, contextlib.suppress(CannotJoinError):  # The run says so.
        for form in *(str(form) for form in forms if form.ranks <= target.world_size), FUTURES:
            pool.prepare_for(plain)
            job = pool.ask(f"{__name__}:try_form", [form], _PROBE_SECONDS * target.time_scale)
            if error := next(filter(None, job.results.values()), None):
                errors[form] = error
            if job.failures:
                pool.close()
                hangs += any(failure.kind == "hang" for failure in job.failures)
            if hangs == _MOST_HANGS:
                break
    return errors


def method_named_by(case: Case, errors: Mapping[str, str]) -> str | None:
    """The missing method that a case's parameters ask for."""
    op, way = str(case.params.get("op")), case.params.get("way")
    if op in errors:
        return METHODS[op]
    needs_future = way in ("future", "callback") and op in OPERATIONS and OPERATIONS[op].flow not in ("pairs", "ring")
    return METHODS[FUTURES] if needs_future and FUTURES in errors else None


def method_met_by(case: Case, job: Job, errors: Mapping[str, str]) -> str | None:
    """The missing method whose error the case has run into, if that error tells which."""
    said = job.failures[0].observed if job.failures else str(job.notes.get("refused", ""))
    if job.failures and FUTURES in errors and errors[FUTURES] in job.failures[0].what:
        return METHODS[FUTURES]  # The case took it for a refusal, which came after the call had written.
    met = {form: error for form, error in errors.items() if re.search(rf"{re.escape(error)}(?!\w)", said)}
    methods = {METHODS[form] for form in met}
    called = METHODS.get(job.failures[0].call.get("op", "")) if job.failures else None
    if named := next((each for each in (called, method_named_by(case, errors)) if each in methods), None):
        return named
    told = {METHODS[form] for form, error in met.items() if _NAMES_A_METHOD.search(error)}
    return told.pop() if len(told) == 1 else None
