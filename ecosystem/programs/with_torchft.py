"""One replica under torchft's Manager: with_torchft.py BACKEND LIGHTHOUSE NAME. It trains until it is killed."""

import json
import signal
import socket
import sys
from datetime import timedelta

import common
import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport

from c10dplug.torchft import ProcessGroupPlugin

backend, lighthouse, name = sys.argv[1:]
timeout = timedelta(seconds=30)

# The Manager has no argument for the address that it listens on, and would take every interface.
server = torchft.manager.ManagerServer
torchft.manager.ManagerServer = lambda **arguments: server(**arguments | {"bind": "127.0.0.1:0"})
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

model = common.model()
group = ProcessGroupPlugin(backend, timeout)
manager = torchft.Manager(
    pg=group,
    checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    load_state_dict=model.load_state_dict,
    state_dict=model.state_dict,
    min_replica_size=2,
    use_async_quorum=False,
    timeout=timeout,
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=port,
    hostname="127.0.0.1",
    lighthouse_addr=lighthouse,
    replica_id=name,
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
inputs, targets = common.dataset().tensors
doomed = []
signal.signal(signal.SIGUSR1, lambda *_: doomed.append(True))

while True:
    manager.start_quorum()
    if doomed:  # The others are now on their way into an all-reduce with this one.
        signal.raise_signal(signal.SIGKILL)
    optimizer.zero_grad()
    share = slice(manager.participating_rank(), None, manager.num_participants())
    torch.nn.functional.mse_loss(model(inputs[share]), targets[share]).backward()
    for parameter in model.parameters():
        manager.allreduce(parameter.grad).wait()
    if manager.should_commit():
        optimizer.step()
        parameters = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
        print(json.dumps([manager.current_step(), manager.num_participants(), parameters]), flush=True)
