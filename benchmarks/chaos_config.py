"""The run that chaos.py kills: a tiny force field on generated slabs, with dropout, an EMA and loader workers.

It notes in `phases.txt` when it begins to train, validate or save, so that a kill can be aimed.
"""

import os
import sys
from typing import Any

import torch
from torch import nn

import nnet
from nnet.geometry.graph import AtomGraph
from nnet.networks.atoms.base import AtomisticNetwork, AtomOutputs


def note(phase: str) -> None:
    with open("phases.txt", "a") as file:
        print(phase, file=file)


def note_saves(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and f".ckpt.{os.getpid()}.partial" in str(arguments[0]):
        note("save")


class NotingSteps(nnet.Callback):
    """The model itself notes nothing, so that its whole step can be compiled."""

    def on_log(self, run: Any, record: Any) -> None:
        note("step")
        if record["split"] == "train" and run.step % eval_period_step == 0:
            note("validation")


class Pairs(AtomisticNetwork):
    """An energy and a central force per edge. It compiles in seconds, which every start has to do."""

    cutoff = 4.0
    has_force_head = True

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.LayerNorm(16), nn.SiLU(), nn.Dropout(0.2), nn.Linear(16, 2))

    def forward(self, graph: AtomGraph) -> AtomOutputs:
        inputs = torch.stack([graph.vectors.norm(dim=1), graph.atomic_numbers[graph.source] / 50], dim=1)
        energies, strengths = self.layers(inputs).unbind(dim=1)
        sums = inputs.new_zeros(graph.atoms, 4).index_add(
            0, graph.target, torch.cat([energies[:, None], strengths[:, None] * graph.vectors], dim=1)
        )
        return AtomOutputs(graph.sum_per_structure(sums[:, 0]) / 100, sums[:, 1:])

    def hot_blocks(self) -> list[nn.Module]:
        return [self.layers]


def tiny_equiformer() -> AtomisticNetwork:
    wide = "8x0e+4x1e"
    return nnet.networks.Equiformer(
        blocks=2,
        features=wide,
        head_features="4x0e+2x1e",
        heads=2,
        hidden_features=wide,
        output_features=wide,
        cutoff=4.0,
        basis_size=8,
        radial_widths=(8,),
        force_head=True,
        attention_dropout=0.2,
        drop_path=0.1,
    )


def tiny_gaunt() -> AtomisticNetwork:
    return nnet.networks.GauntNet(blocks=2, channels=8, max_degree=2, edge_channels=8, product_channels=8, cutoff=4.0)


sys.addaudithook(note_saves)

epochs = nnet.option("epochs", 1)
ema_tau = 0.99
step_log_period = 1
saving_period_step = 3
eval_period_step = 4
training_dataset = nnet.datasets.Structures("train.extxyz", batch_size=5, num_workers=2)
evaluation_dataset = nnet.datasets.Structures("val.extxyz", batch_size=3, num_workers=1)
callbacks = [NotingSteps()]

network = nnet.option("network", "equiformer")
model = nnet.models.ForceField(
    {"equiformer": tiny_equiformer, "pairs": Pairs, "gaunt": tiny_gaunt}[network](),
    forces="gradient" if network == "gaunt" else "direct",
    optimizer=nnet.AdamW(lr=5e-3, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=0.5),
    clip_norm=10,
)
