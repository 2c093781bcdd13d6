"""Equiformer on OC20: energies and forces of adsorbates on catalyst surfaces."""

import math

import torch

import nnet

# This declares data=, train=, val= and test=, and an option for each keyword.
oc20 = nnet.datasets.OC20Options("s2ef", energy="auto", energy_key="energy", forces_key="forces")
default_size = "small" if oc20.on_sample else "paper"
size = nnet.option("size", default_size, help="size of the network, with its recipe", choices=("small", "paper"))
forces = nnet.option(
    "forces", "direct", help="predict forces with a head, or as the energy's gradient", choices=("direct", "gradient")
)

NETWORKS = {
    # Liao and Smidt 2023: the OC20 network, with the vector outputs of its auxiliary task.
    "paper": {
        "blocks": 6,
        "features": "256x0e+128x1e",
        "message_features": "256x0e+128x1e",
        "head_features": "32x0e+16x1e",
        "heads": 8,
        "hidden_features": "768x0e+384x1e",
        "output_features": "512x0e+256x1e",
        "harmonics": "1x0e+1x1e",
        "cutoff": 5.0,
        "max_neighbors": 500,
        "basis": "gaussian",
        "basis_size": 128,
        "radial_widths": (64, 64),
        "elements": range(84),
        "tags": True,
    },
    "small": {
        "blocks": 2,
        "features": "32x0e+16x1e",
        "message_features": "32x0e+16x1e",
        "head_features": "8x0e+4x1e",
        "heads": 4,
        "hidden_features": "96x0e+48x1e",
        "output_features": "64x0e+32x1e",
        "harmonics": "1x0e+1x1e",
        "cutoff": 5.0,
        "max_neighbors": 20,
        "basis": "exp",
        "basis_size": 96,
        "radial_widths": (32, 32),
        "elements": range(119),
        "tags": False,
    },
}
small_epochs = 4 if oc20.on_sample else 20
RECIPES = {
    # EquiformerV2's recipe for S2EF-2M (Liao et al. 2024), in float32.
    "paper": {"batch_size": 64, "epochs": 12, "lr": 2e-4, "warmup_epochs": 0.1, "cpu_edges": 6_000},
    "small": {"batch_size": 4, "epochs": small_epochs, "lr": 5e-3, "warmup_epochs": 0.5, "cpu_edges": 20_000},
}
recipe = RECIPES[size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="structures per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
dropout = nnet.option("dropout", size != "small", help="in training, drop 10% of attention weights and 5% of branches")
energy_weight = 10.0 if oc20.on_sample else 2.0
energy_weight = nnet.option("energy_weight", energy_weight, help="weight of the energy in the loss; forces have 100")

training_dataset, evaluation_dataset, test_dataset = oc20.datasets(batch_size)
relaxation_dataset = oc20.relaxation_dataset(batch_size)  # declares relax=

to_relax = nnet.option("relax_in_validation", 0, help="number of structures from relax= to relax at each validation")
if to_relax and relaxation_dataset is None:
    raise nnet.UserError("relax_in_validation needs structures. Name them with relax=.")
callbacks = [nnet.RelaxationCheck(relaxation_dataset, to_relax)] if to_relax else []

# A GPU that runs out of memory lowers the budget by itself. On a CPU, the system kills the process instead.
micro_batch_budget = None if torch.cuda.is_available() else recipe["cpu_edges"]  # edges in one pass
ema_tau = 0.999
eval_steps = math.ceil(10_000 / batch_size)  # a fixed subset during training; --mode evaluation scores everything
eval_period_step = 5000
saving_period_step = 1000

optimizer_class = nnet.Muon if size == "small" else nnet.AdamW
model = nnet.models.ForceField(
    nnet.networks.Equiformer(
        **NETWORKS[size],
        force_head=forces == "direct",
        attention_dropout=0.1 if dropout else 0.0,
        drop_path=0.05 if dropout else 0.0,
    ),
    forces=forces,
    energy_weight=energy_weight,
    force_weight=100,
    optimizer=optimizer_class(lr=lr, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=recipe["warmup_epochs"]),
    clip_norm=100,
)
