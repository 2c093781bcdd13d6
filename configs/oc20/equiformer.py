"""Equiformer on OC20: energies and forces of adsorbates on catalyst surfaces."""

import math

import torch

import nnet

data = nnet.option("data", "sample", help="sample (generated), 200k, 2M, 20M, all, or your own folder, file or glob")
train = nnet.option("train", None, help="a file, folder or glob to train on, in place of data's")
val = nnet.option("val", None, help="likewise to validate on; or val_ood_ads and the like; official is all four")
source = {
    "train": train,
    "val": val,
    "test": nnet.option("test", None, help="likewise to test on, or to predict; official downloads the four test sets"),
    "energy": nnet.option("energy", "auto", "auto: adsorption where the files allow", ("auto", "adsorption", "total")),
    "energy_key": nnet.option("energy_key", "energy", help="the name of the energy in your files"),
    "forces_key": nnet.option("forces_key", "forces", help="the name of the forces in your files"),
}
on_sample = data == "sample" and train is None
size = nnet.option("size", "small" if on_sample else "paper", "the network and its recipe", ("small", "paper"))
forces = nnet.option("forces", "direct", "from a force head, or as the energy's gradient", ("direct", "gradient"))
paper = size == "paper"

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

# size=paper follows EquiformerV2's recipe for S2EF-2M (Liao et al. 2024), in float32. size=small was tuned by trial.
batch_size = nnet.option("batch_size", 64 if paper else 4, help="structures per step, over all processes")
if batch_size < 1:
    raise nnet.UserError("batch_size must be at least 1.")
epochs = nnet.option("epochs", 12 if paper else 4 if on_sample else 20)
lr = nnet.option("lr", 2e-4 if paper else 5e-3, help="the peak learning rate")
dropout = nnet.option("dropout", paper, help="drop 10% of attention weights and 5% of residual branches")
# In edges. A GPU that runs out of memory lowers the budget by itself. On a CPU, the system kills the process instead.
micro_batch_budget = None if torch.cuda.is_available() else 6_000 if paper else 20_000
ema_tau = 0.999
eval_steps = math.ceil(10_000 / batch_size)  # a fixed subset during training; --mode evaluation scores everything
eval_period_step = 5000
saving_period_step = 1000

training_dataset = nnet.datasets.OC20(data, "train", **source, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.OC20.parts(data, "val", **source, batch_size=batch_size)
test_dataset = nnet.datasets.OC20.parts(data, "test", **source, batch_size=batch_size)

# For --mode relaxation, unless it is given --input.
relax = "sample" if on_sample and source["energy"] != "total" else None
relax = nnet.option("relax", relax, help="IS2RE structures to relax: a path, or val_id")
initial = {"task": "is2re", "val": relax, "energy": source["energy"], "batch_size": max(batch_size, 32)}
relaxation_dataset = relax and nnet.datasets.OC20(relax, "val", **initial)
checked = nnet.option("relax_in_validation", 0, help="how many of those to relax at each validation")
if checked and not relax:
    raise nnet.UserError("relax_in_validation needs structures. Name them with relax=.")
callbacks = [nnet.RelaxationCheck(relaxation_dataset, checked)] if checked else []

model = nnet.models.ForceField(
    nnet.networks.Equiformer(
        **NETWORKS[size],
        force_head=forces == "direct",
        attention_dropout=0.1 if dropout else 0.0,
        drop_path=0.05 if dropout else 0.0,
    ),
    forces=forces,
    energy_weight=nnet.option(
        "energy_weight", 10.0 if on_sample else 2.0, help="in the loss; that of the forces is 100"
    ),
    force_weight=100,
    optimizer=(nnet.AdamW if paper else nnet.Muon)(lr=lr, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=0.1 if paper else 0.5),
    clip_norm=100,
)
