"""Any number per structure, from your own files: a key of extxyz or a database, or a column of id_prop.csv."""

import re

import nnet

data = nnet.option("data", None, help="a file, folder or glob of structures")
target = nnet.option("target", "target", help="the name of the number; by default id_prop.csv's first")
size = nnet.option("size", "small", "the network and its recipe", ("small", "medium"))
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to fine-tune, also a potential's")
refit = nnet.option("refit", True, help="take the target's scale and references from these data")
pooling = nnet.option("pooling", "auto", "over atoms: a supercell multiplies a sum", ("auto", "sum", "mean"))

NETWORKS = {
    "small": {"blocks": 2, "max_degree": 2, "channels": 32, "edge_channels": 64, "product_channels": 32},
    "medium": {"blocks": 3, "max_degree": 2, "channels": 96, "edge_channels": 128, "product_channels": 64},
}
RECIPES = {  # atoms in a batch, epochs, rate
    "small": (256, 30, 5e-3),
    "medium": (512, 100, 3e-3),
}
atoms_per_batch, epochs, lr = RECIPES[size]
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", 2e-3 if pretrained else lr, help="the peak learning rate")
cutoff = nnet.option("cutoff", 5.0, help="in Å; a pretrained network keeps its own")
ema_tau = 0.99

calculations = nnet.datasets.Calculations(
    data,
    train=nnet.option("train", None, help="a file, folder or glob to train on, in place of data's"),
    val=nnet.option("val", None, help="likewise to validate on"),
    test=nnet.option("test", None, help="likewise to test on"),
    validation_share=nnet.option("validation_share", 0.1, help="held out if there are no validation files"),
    split_seed=nnet.option("split_seed", 0),
    drop=nnet.option("drop", False, help="leave out the structures that would stop the run"),
    units=nnet.option("units", None, help="of lengths, such as Bohr; the target keeps its own"),
    target=target,
    batch_size=nnet.option("batch_size", 0, help=f"structures per step; 0 takes about {atoms_per_batch} atoms"),
    atoms_per_batch=atoms_per_batch,
)
training_dataset, evaluation_dataset, test_dataset = calculations.training, calculations.validation, calculations.test

unit = nnet.option("unit", "", help="of the target, for tables and plots")
missing = nnet.option("missing", "error", "mask lets a structure lack the target", ("error", "mask"))


def task(network):
    return nnet.models.Property(
        network,
        target=re.sub(r"^(?=\d)|[^A-Za-z0-9_]+", "_", target),  # as a key of extxyz
        unit=unit,
        extensive=pooling != "mean",
        averaged={"auto": "auto", "sum": False, "mean": True}[pooling],
        missing=missing,
        optimizer=nnet.Muon(lr=lr, weight_decay=1e-2),
        schedule=nnet.WarmupCosine(warmup_epochs=epochs / 50),
        clip_norm=10,
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: task(trained.network), refit=refit)
else:
    model = task(nnet.networks.GauntNet(**NETWORKS[size], cutoff=cutoff))
