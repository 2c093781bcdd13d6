"""Equiformer on OC20's IS2RE: the relaxed adsorption energy, from the initial structure."""

import torch

import nnet

data = nnet.option("data", "sample", help="sample (generated), 10k, 100k, all, or your own folder, file or glob")
train = nnet.option("train", None, help="a file, folder or glob to train on, in place of data's")
source = {
    "task": "is2re",
    "train": train,
    "val": nnet.option("val", None, help="likewise to validate on; or val_ood_ads and the like"),
    "test": nnet.option("test", None, help="likewise to test on, or to predict"),
    "energy_key": nnet.option("energy_key", None, help="the name of the relaxed energy in your files"),
}
on_sample = data == "sample" and train is None
size = nnet.option("size", "small" if on_sample else "paper", "the network and its recipe", ("small", "paper"))
noisy = nnet.option("noisy_nodes", False, help="also learn the relaxed positions, from noised structures")
paper = size == "paper"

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

batch_size = nnet.option("batch_size", 32 if paper else 8, help="structures per step, over all processes")
epochs = nnet.option("epochs", (40 if noisy else 20) if paper else 12)
lr = nnet.option("lr", (5e-4 if noisy else 2e-4) if paper else 5e-3, help="the peak learning rate")
dropout = nnet.option("dropout", paper, help="drop 20% of attention weights, and with noisy nodes 5% of branches")
# In edges. A GPU that runs out of memory lowers the budget by itself. On a CPU, the system kills the process instead.
micro_batch_budget = None if torch.cuda.is_available() else (2_000 if noisy else 6_000) if paper else 20_000
ema_tau = None if paper else 0.99

training_dataset = nnet.datasets.OC20(data, "train", **source, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.OC20.parts(data, "val", **source, batch_size=batch_size)
test_dataset = nnet.datasets.OC20.parts(data, "test", **source, batch_size=batch_size)

model = nnet.models.RelaxedEnergy(
    nnet.networks.Equiformer(
        **NETWORKS[size],
        force_head=noisy,
        attention_dropout=0.2 if dropout else 0.0,
        drop_path=0.05 if dropout and noisy else 0.0,
    ),
    noisy_nodes=nnet.models.NoisyNodes() if noisy else None,
    optimizer=(nnet.AdamW if paper else nnet.Muon)(lr=lr, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=2 if paper else 0.5),
)
