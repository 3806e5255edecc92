"""The programs' model and data, and how they tell the test what happened. Nothing here imports c10dplug."""

import json
import pickle

import torch
import torch.distributed as dist

STEPS, BATCH = 6, 4


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def dataset():
    inputs = torch.randn(4 * STEPS * BATCH, 16, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))


def report(losses):
    """Only a plugin's entries in the flight recorder have the field `backend`."""
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace()).get("entries", [])
    backends = [entry["backend"] for entry in entries if "backend" in entry]
    outcome = {"rank": dist.get_rank(), "losses": losses, "served_by": sorted({*backends}), "operations": len(backends)}
    print(f"OUTCOME {json.dumps(outcome)}\n", end="", flush=True)
