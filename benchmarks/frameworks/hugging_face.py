"""Hugging Face's Trainer: a tiny GPT-2, with gradient accumulation, evaluation and checkpoints."""

import sys
import tempfile
import time

import torch
from clock import Clock
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Tokens(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.001)
        ids = torch.randint(4000, (48,))
        return {"input_ids": ids, "labels": ids}


torch.set_num_threads(1)
model = GPT2LMHeadModel(GPT2Config(vocab_size=4000, n_positions=48, n_embd=128, n_layer=2, n_head=2))
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=151,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=30,
        save_steps=5,
        save_total_limit=1,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=Tokens(2000), eval_dataset=Tokens(400))
    trainer.create_optimizer()
    clock = Clock()
    for owner, method, name in (
        (trainer, "get_batch_samples", "wait for data"),
        (trainer, "compute_loss", "forward"),
        (trainer.accelerator, "backward", "backward"),
        (type(trainer.optimizer), "step", "optimizer"),
        (model, "zero_grad", "optimizer"),
        (trainer, "evaluate", "evaluation"),
        (trainer, "_save_checkpoint", "checkpoints"),
    ):
        clock.wrap(owner, method, name)
    register_optimizer_step_post_hook(clock.end_step)
    trainer.train()
clock.save(sys.argv[1])
