"""Pre-training GearNet on structures without labels. Its run folder is then another config's pretrained=."""

import nnet

data = nnet.option("data", None, help="a folder, zip or tar of structures, or download for AlphaFold DB")
task = nnet.option(
    "task",
    "multiview",
    help="self-supervised task: match two crops of a protein, or predict the named hidden quantity",
    choices=("multiview", "residue_type", "distance", "angle", "dihedral"),
)
size = nnet.option("size", "small", help="size of the network, with its recipe", choices=("small", "paper"))
ieconv = nnet.option("ieconv", False, help="train GearNet-Edge-IEConv, as fold.py uses, in place of GearNet-Edge")
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to take the encoder from")
encoder = nnet.option(
    "encoder", "gearnet", help="esm_gearnet adds a language model", choices=("gearnet", "esm_gearnet")
)
ESM = {"small": "facebook/esm2_t6_8M_UR50D", "paper": "facebook/esm2_t33_650M_UR50D"}
esm = nnet.option("esm", None, help=f"the ESM-2 of esm_gearnet, by name or as a folder; by default {ESM[size]}")
with_esm = encoder == "esm_gearnet"
if (esm and not with_esm) or (pretrained and with_esm):
    raise nnet.UserError("esm= needs encoder=esm_gearnet, and pretrained= brings its own encoder. Leave one out.")
lr_ratio = nnet.option("lr_ratio", 0.0, help="learning rate of ESM, as a multiple of lr; 0 freezes it")
if (ieconv and with_esm) or (lr_ratio and not with_esm):
    raise nnet.UserError("lr_ratio= is for encoder=esm_gearnet, and ieconv= is not. Leave one out.")

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "edge_messages": True, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "edge_messages": True, "readout": "sum"},
}
# The authors divided each of their batches among 4 GPUs.
RECIPES = {
    "small": {"batch_size": 16, "epochs": 10, "lr": 6e-3},
    "paper": {"batch_size": 512 if task == "distance" else 384, "epochs": 50, "lr": 1e-3},
    "paper_ieconv": {"batch_size": 96 if task == "multiview" else 128, "epochs": 100, "lr": 1e-3},
}
recipe = RECIPES["paper_ieconv" if size == "paper" and ieconv else size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="proteins per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="learning rate; with size=small, its peak")

KINDS = ("classes", "numbers", "residues")
proteins = nnet.datasets.Proteins(
    data,
    labelled=False,
    official="alphafold",
    species=nnet.option("species", "all", help="the species of AlphaFold DB to download, such as ecoli+yeast"),
    group_similar=nnet.option(
        "group_similar", True, help="keep similar sequences on one side of a split that is drawn"
    ),
    batch_size=batch_size,
    column=nnet.option("column", None, help="column of labels.csv; match classify.py's to hold out the same proteins"),
    kind=nnet.option(
        "kind", "classes", help="numbers or residues, to match the split of regress.py or residues.py", choices=KINDS
    ),
    split_seed=nnet.option(
        "split_seed", 0, help="seed of the split; match classify.py's to hold out the same proteins"
    ),
)
training_dataset, evaluation_dataset = proteins.training, proteins.validation

if size == "small":
    training = {
        "optimizer": nnet.Muon(lr=lr, weight_decay=0.05),
        "schedule": nnet.WarmupCosine(warmup_epochs=epochs / 20),
    }
else:
    training = {"optimizer": nnet.AdamW(lr=lr)}


def pretraining_model(network):
    if task == "multiview":
        return nnet.models.MultiviewContrast(network, **training)
    return nnet.models.SelfPrediction(network, task, **training)


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: pretraining_model(trained.network))
elif with_esm:
    model = pretraining_model(nnet.networks.ESMGearNet(esm or ESM[size], lr_ratio=lr_ratio, **NETWORKS[size]))
elif ieconv:
    model = pretraining_model(nnet.networks.GearNetIEConv(**NETWORKS[size]))
else:
    model = pretraining_model(nnet.networks.GearNet(**NETWORKS[size]))
