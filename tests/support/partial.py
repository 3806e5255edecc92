"""Backends without c10dplug that lack methods and have faults, as a vendor's first one does. Gloo moves their bytes."""

import os

import torch
import torch.distributed as dist


class Finished(dist.Work):
    def wait(self, timeout=None):
        return True


class Partial(dist.ProcessGroup):
    """It has no futures, and each call waits for its peers. MAX of float32, and any reduction of int8, is wrong."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def _finish(self, work):
        work.wait()
        return Finished()

    def allreduce(self, tensors, opts):
        finished = self._finish(self.gloo.allreduce(tensors, opts))
        (tensor,) = tensors
        if tensor.dtype == torch.int8 or (opts.reduceOp == dist.ReduceOp.MAX and tensor.dtype == torch.float32):
            tensor.add_(1)
        return finished

    def broadcast(self, tensors, opts):
        if tensors[0].dim() > 1:
            raise RuntimeError("the reduce_scatter inside takes no such shape")
        return self._finish(self.gloo.broadcast(tensors, opts))

    def allgather(self, outputs, inputs, opts):
        return self._finish(self.gloo.allgather(outputs, inputs, opts))

    def barrier(self, opts):
        return self._finish(self.gloo.barrier())


class Hopeless(Partial):
    def allreduce(self, tensors, opts):
        return Finished()


def _placed(store, rank, size, timeout):
    """It starts as a library that asks its launcher does."""
    assert 0 <= int(os.environ["LOCAL_RANK"]) < int(os.environ["LOCAL_WORLD_SIZE"])
    assert (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) == (rank, size)
    return dist.ProcessGroupGloo(store, rank, size, timeout)


dist.Backend.register_backend("partial", Partial, devices=["cpu"])
dist.Backend.register_backend("hopeless", Hopeless, devices=["cpu"])
dist.Backend.register_backend("placed", _placed, devices=["cpu"])
