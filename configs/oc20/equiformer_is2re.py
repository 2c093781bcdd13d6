"""Equiformer on OC20's IS2RE: the relaxed adsorption energy, from the initial structure."""

import torch

import nnet

# This declares data=, train=, val=, test= and energy_key=.
oc20 = nnet.datasets.OC20Options("is2re", energy_key=None)
default_size = "small" if oc20.on_sample else "paper"
size = nnet.option("size", default_size, help="size of the network, with its recipe", choices=("small", "paper"))
noisy = nnet.option("noisy_nodes", False, help="also learn the relaxed positions, from structures with added noise")

NETWORKS = {
    # Liao and Smidt 2023. The other arguments' defaults are theirs: 256x0e+128x1e, 8 heads, 5 Å.
    "paper": {
        "blocks": 18 if noisy else 6,
        "message_features": "256x0e+128x1e",
        "output_features": "512x0e+256x1e" if noisy else "512x0e",
    },
    "small": {
        "blocks": 2,
        "features": "32x0e+16x1e",
        "message_features": "32x0e+16x1e",
        "head_features": "8x0e+4x1e",
        "heads": 4,
        "hidden_features": "96x0e+48x1e",
        "output_features": "64x0e+32x1e" if noisy else "64x0e",
        "max_neighbors": 20,
        "basis": "exp",
        "basis_size": 32,
        "radial_widths": (32, 32),
        "elements": range(119),
        "tags": False,
    },
}
RECIPES = {
    "paper": {"batch_size": 32, "epochs": 20, "lr": 2e-4, "warmup_epochs": 2, "cpu_edges": 6_000},
    "paper_noisy": {"batch_size": 32, "epochs": 40, "lr": 5e-4, "warmup_epochs": 2, "cpu_edges": 2_000},
    "small": {"batch_size": 8, "epochs": 12, "lr": 5e-3, "warmup_epochs": 0.5, "cpu_edges": 20_000},
}
recipe = RECIPES["paper_noisy" if size == "paper" and noisy else size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="structures per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
dropout = nnet.option(
    "dropout", size == "paper", help="in training, drop 20% of attention weights, and with noisy nodes 5% of branches"
)

training_dataset, evaluation_dataset, test_dataset = oc20.datasets(batch_size)

# A GPU that runs out of memory lowers the budget by itself. On a CPU, the system kills the process instead.
micro_batch_budget = None if torch.cuda.is_available() else recipe["cpu_edges"]  # edges in one pass
ema_tau = 0.99 if size == "small" else None

optimizer_class = nnet.Muon if size == "small" else nnet.AdamW
model = nnet.models.RelaxedEnergy(
    nnet.networks.Equiformer(
        **NETWORKS[size],
        force_head=noisy,
        attention_dropout=0.2 if dropout else 0.0,
        drop_path=0.05 if dropout and noisy else 0.0,
    ),
    noisy_nodes=nnet.models.NoisyNodes() if noisy else None,
    optimizer=optimizer_class(lr=lr, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=recipe["warmup_epochs"]),
)
