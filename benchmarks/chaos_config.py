"""The run that chaos.py kills: a tiny Equiformer on generated slabs, with dropout, an EMA and loader workers.

It notes in `phases.txt` when it begins to train, validate or save, so that a kill can be aimed.
"""

import os
import sys
from typing import Any

import nnet


def note(phase: str) -> None:
    with open("phases.txt", "a") as file:
        print(phase, file=file)


def note_saves(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and f".ckpt.{os.getpid()}.partial" in str(arguments[0]):
        note("save")


class NotingForceField(nnet.models.ForceField):
    def losses(self, batch: Any) -> Any:
        note("step")
        return super().losses(batch)

    def metrics(self, batch: Any) -> Any:
        note("validation")
        return super().metrics(batch)


sys.addaudithook(note_saves)

epochs = nnet.option("epochs", 1)
ema_tau = 0.99
step_log_period, saving_period_step, eval_period_step = 1, 3, 4
training_dataset = nnet.datasets.Structures("train.extxyz", batch_size=5, num_workers=2)
evaluation_dataset = nnet.datasets.Structures("val.extxyz", batch_size=3, num_workers=1)

wide, narrow = "8x0e+4x1e", "4x0e+2x1e"
model = NotingForceField(
    nnet.networks.Equiformer(
        blocks=2,
        features=wide,
        head_features=narrow,
        heads=2,
        hidden_features=wide,
        output_features=wide,
        cutoff=4.0,
        basis_size=8,
        radial_widths=(8,),
        force_head=True,
        attention_dropout=0.2,
        drop_path=0.1,
    ),
    forces="direct",
    optimizer=nnet.AdamW(lr=5e-3, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=0.5),
    clip_norm=10,
)
