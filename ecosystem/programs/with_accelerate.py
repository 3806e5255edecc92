import common
import torch
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), common.model()
model, optimizer, batches = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.05), torch.utils.data.DataLoader(common.dataset(), common.BATCH)
)
losses = []
for inputs, targets in batches:
    accelerator.backward(loss := torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()).mean().item())
common.report(losses)
accelerator.end_training()
