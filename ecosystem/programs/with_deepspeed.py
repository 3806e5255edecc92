import sys

import common
import deepspeed
import torch
import torch.distributed as dist

# On a CPU DeepSpeed otherwise compiles an all-reduce of its own, which bypasses the backend.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

stage, *backend = sys.argv[1:]
if backend:
    deepspeed.init_distributed(dist_backend=backend[0])
model = common.model()
configuration = {
    "train_micro_batch_size_per_gpu": common.BATCH,
    "zero_optimization": {"stage": int(stage), "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
}
engine, _, batches, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.05),
    training_data=common.dataset(),
    config=configuration,
)
losses = []
for inputs, targets in batches:
    engine.backward(loss := torch.nn.functional.mse_loss(engine(inputs), targets))
    engine.step()
    losses.append(loss.item())
common.report(losses)
dist.destroy_process_group()
