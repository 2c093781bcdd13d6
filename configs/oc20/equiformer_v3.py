"""EquiformerV3 on OC20: energies and forces of adsorbates on catalyst surfaces."""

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
paper = size != "small"

NETWORKS = {
    # arXiv:2604.09130. The other arguments' defaults are theirs: 128 channels, 8 heads, 12 Å and 20 neighbours.
    "paper": {"blocks": 8, "max_degree": 6, "max_order": 2},
    "small": {
        "blocks": 2,
        "max_degree": 2,
        "max_order": 1,
        "channels": 32,
        "attention_channels": 16,
        "heads": 4,
        "logit_channels": 8,
        "value_channels": 8,
        "feed_forward_channels": 32,
        "edge_channels": 32,
        "basis_size": 64,
        "cutoff": 6.0,
        "elements": range(119),
    },
}

# size=paper follows the authors' recipe for S2EF-2M, which they ran with energy=total and --precision fp16.
batch_size = nnet.option("batch_size", 64 if paper else 4, help="structures per step, over all processes")
if batch_size < 1:
    raise nnet.UserError("batch_size must be at least 1.")
epochs = nnet.option("epochs", 12 if paper else 5 if on_sample else 8)
lr = nnet.option("lr", 2e-4 if paper else 5e-3, help="the peak learning rate")
dropout = nnet.option("dropout", paper, help="drop attention weights and residual branches")
dens = nnet.option("dens", False, help="also learn to denoise structures (DeNS); needs direct forces")
# In edges. A GPU that runs out of memory lowers the budget by itself. On a CPU, the system kills the process instead.
micro_batch_budget = None if torch.cuda.is_available() else 2_000 if paper else 20_000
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
    nnet.networks.EquiformerV3(
        **NETWORKS[size],
        force_head=forces == "direct",
        denoising_head=dens,
        attention_dropout=0.1 if dropout else 0.0,
        drop_path=0.05 if dropout else 0.0,
    ),
    forces=forces,
    energy_weight=nnet.option(
        "energy_weight", 150.0 if on_sample else 4.0 if paper else 2.0, help="in the loss; the forces have 100"
    ),
    force_weight=100,
    denoising=nnet.models.DeNS() if dens else None,
    optimizer=(nnet.AdamW if paper else nnet.Muon)(lr=lr, weight_decay=1e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=0.1 if paper else 0.5),
    clip_norm=100,
)
