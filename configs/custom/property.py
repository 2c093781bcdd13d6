"""Any number per structure, from your own files: a key of extxyz or a database, or a column of id_prop.csv."""

import re

import nnet

data = nnet.option("data", None, help="a file, folder or glob of structures")
target = nnet.option("target", "target", help="name of the number to learn; by default id_prop.csv's first number")
size = nnet.option("size", "small", help="size of the network, with its recipe", choices=("small", "medium"))
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to fine-tune; it may be a potential's")
config = nnet.option("config", None, help="the config that defines the pretrained network, if it is your own class")
refit = nnet.option("refit", True, help="fit a pretrained model's scale and references to the new data")
pooling = nnet.option(
    "pooling",
    "auto",
    help="sum over atoms (a supercell multiplies the target) or average; auto lets the data decide",
    choices=("auto", "sum", "mean"),
)

NETWORKS = {
    "small": {"blocks": 2, "max_degree": 2, "channels": 32, "edge_channels": 64, "product_channels": 32},
    "medium": {"blocks": 3, "max_degree": 2, "channels": 96, "edge_channels": 128, "product_channels": 64},
}
RECIPES = {
    "small": {"atoms_per_batch": 256, "epochs": 30, "lr": 5e-3},
    "medium": {"atoms_per_batch": 512, "epochs": 100, "lr": 3e-3},
}
recipe = RECIPES[size]

atoms_per_batch = recipe["atoms_per_batch"]
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", 2e-3 if pretrained else recipe["lr"], help="peak learning rate")
cutoff = nnet.option("cutoff", 5.0, help="radius of an atom's neighbourhood, in Å; a pretrained network keeps its own")
ema_tau = 0.99

train = nnet.option("train", None, help="a file, folder or glob to train on, in place of the training set of data=")
val = nnet.option("val", None, help="a file, folder or glob to validate on")
test = nnet.option("test", None, help="a file, folder or glob to test on")
calculations = nnet.datasets.Calculations(
    data,
    train=train,
    val=val,
    test=test,
    validation_share=nnet.option("validation_share", 0.1, help="fraction held out if there are no validation files"),
    split_seed=nnet.option("split_seed", 0, help="seed that chooses the structures to hold out for validation"),
    drop=nnet.option("drop", False, help="leave out the structures that fail the data check, instead of stopping"),
    units=nnet.option("units", None, help="unit of length in your files, such as Bohr; the target keeps its own"),
    target=target,
    batch_size=nnet.option("batch_size", 0, help=f"structures per step; 0 takes about {atoms_per_batch} atoms"),
    atoms_per_batch=atoms_per_batch,
)
training_dataset, evaluation_dataset, test_dataset = calculations.training, calculations.validation, calculations.test
if test and not (data or train or val):  # only a test set to score
    evaluation_dataset = None

unit = nnet.option("unit", "", help="unit of the target, shown in tables and plots")
missing = nnet.option(
    "missing", "error", help="stop at a structure that lacks the target, or mask it", choices=("error", "mask")
)


def property_model(network):
    return nnet.models.Property(
        network,
        target=re.sub(r"^(?=\d)|[^A-Za-z0-9_]+", "_", target),  # a valid key in an extxyz file
        unit=unit,
        extensive=pooling != "mean",
        averaged={"auto": "auto", "sum": False, "mean": True}[pooling],
        missing=missing,
        optimizer=nnet.Muon(lr=lr, weight_decay=1e-2),
        schedule=nnet.WarmupCosine(warmup_epochs=epochs / 50),
        clip_norm=10,
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: property_model(trained.network), refit=refit, config=config)
elif config:
    raise nnet.UserError("config= says how to open pretrained=, which is not given. Add that, or use -c CONFIG.")
else:
    model = property_model(nnet.networks.GauntNet(**NETWORKS[size], cutoff=cutoff))
