import tempfile

import common
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

tokens = torch.randint(5000, (16, 16), generator=torch.Generator().manual_seed(0))
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
    trainer.train()
    common.report([line["loss"] for line in trainer.state.log_history if "loss" in line])
    trainer.accelerator.end_training()
