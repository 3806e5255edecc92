import os
import sys

import common
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

losses = []


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.model()

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])
        losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    num_nodes=int(os.environ["WORLD_SIZE"]) // 2,
    strategy=DDPStrategy(process_group_backend=sys.argv[1]) if sys.argv[1:] else "ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), torch.utils.data.DataLoader(common.dataset(), common.BATCH))
common.report(losses)
