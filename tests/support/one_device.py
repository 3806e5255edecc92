"""Registers ``picky``: the stream model on a single device, with a library that wants a name for each rank."""

import dataclasses
import itertools
import os

import torch

from c10dplug import hookimpl, register_plugin
from c10dplug_faults.stream_model import backend


class Stream:
    """The commands take a device for an accelerator if torch gives it distinct streams, which the model's does not."""

    ids = itertools.count()

    def __init__(self, device):
        self.stream_id = next(self.ids)


torch.Stream = Stream


class Communicator(backend.Communicator):
    def __init__(self, context):
        if context.size > 1 and os.environ.get("PICKY_HOST") != f"host-{context.rank}":
            raise RuntimeError("two ranks are on one device")
        super().__init__(context)


class Plugin(backend.Plugin):
    @hookimpl
    def describe_backend(self):
        info = super().describe_backend()
        return dataclasses.replace(info, spec_version=2, sharing_variables={"PICKY_HOST": "host-{rank}"})


register_plugin("picky", Plugin(Communicator))
