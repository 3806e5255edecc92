"""The keywords of the bindings of ProcessGroup and Backend, for calls that Python makes of a plugin's directly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

# For each method of Calls: its parameters in order, each with every name that an overload gives it.
_KEYWORDS = {
    "allreduce": "tensors|tensor opts|op timeout",
    "allreduce_coalesced": "tensors opts",
    "broadcast": "tensors|tensor opts|root timeout",
    "reduce": "tensors|tensor opts|root op timeout",
    "allgather": "output_tensors input_tensors|input_tensor opts|timeout",
    "all_gather_single": "output input opts",
    "allgather_coalesced": "output_lists input_list opts",
    "all_gather_single_coalesced": "outputs inputs opts",
    "reduce_scatter": "output_tensors|output input_tensors|input_tensor|input opts|op timeout",
    "reduce_scatter_single": "outputTensor|output inputTensor|input opts",
    "reduce_scatter_single_coalesced": "outputs inputs opts",
    "alltoall": "output_tensors|output_tensor input_tensors|input_tensor opts",
    "all_to_all_single": "output|output_tensor input|input_tensor output_split_sizes input_split_sizes opts|timeout",
    "gather": "output_tensors input_tensors|input_tensor opts|root timeout",
    "gather_single": "output input opts",
    "scatter": "output_tensors|output_tensor input_tensors opts|root timeout",
    "barrier": "opts|timeout",
    "send": "tensors dstRank tag",
    "recv": "tensors srcRank tag",
    "recv_anysource": "tensors tag",
}

Arguments = tuple[Any, ...]


def by_position(name: str, method: Callable[..., Any]) -> Callable[[Arguments, dict[str, Any]], Arguments]:
    """Return what turns a call of the method `name` into positional arguments for `method` of Calls."""
    places = _KEYWORDS[method.__name__].split()
    positions = {keyword: position for position, place in enumerate(places) for keyword in place.split("|")}
    required = sum(each.default is each.empty for each in inspect.signature(method).parameters.values()) - 1

    def convert(args: Arguments, kwargs: dict[str, Any]) -> Arguments:
        values = dict(enumerate(args))
        for keyword, value in kwargs.items():
            if keyword not in positions:
                raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")
            if positions[keyword] in values:
                raise TypeError(f"{name}() got multiple values for {places[positions[keyword]].replace('|', ' or ')}")
            values[positions[keyword]] = value
        for position in range(len(args), required):
            if position not in values:
                raise TypeError(f"{name}() lacks the argument {places[position].replace('|', ' or ')}")
        return tuple(map(values.get, range(max(values, default=-1) + 1)))

    return convert
