"""GearNet on one branch of the Gene Ontology, with the published recipe."""

import math

import nnet

data = nnet.option("data", None, help="path of the dataset's folder GeneOntology, or download to fetch it")
size = nnet.option("size", "paper", help="size of the network, with its recipe", choices=("small", "paper"))
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to take the encoder from")
encoder = nnet.option(
    "encoder", "gearnet", help="esm_gearnet adds a language model", choices=("gearnet", "esm_gearnet")
)
ESM = {"small": "facebook/esm2_t6_8M_UR50D", "paper": "facebook/esm2_t33_650M_UR50D"}
esm = nnet.option("esm", None, help=f"the ESM-2 of esm_gearnet, by name or as a folder; by default {ESM[size]}")
with_esm = encoder == "esm_gearnet"
if (esm and not with_esm) or (pretrained and with_esm):
    raise nnet.UserError("esm= needs encoder=esm_gearnet, and pretrained= brings its own encoder. Leave one out.")
edge_messages = nnet.option(
    "edge_messages", not with_esm, help="pass messages between edges too; ignored with pretrained="
)
branch = nnet.option(
    "branch",
    "MF",
    help="branch of the ontology: molecular function, biological process or cellular component",
    choices=("MF", "BP", "CC"),
)
test_cutoff = nnet.option(
    "test_cutoff",
    0.95,
    help="test on proteins with at most this sequence identity to the training set",
    choices=(0.3, 0.4, 0.5, 0.7, 0.95),
)

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "readout": "sum"},
}
# The paper's batch is 2 proteins on each of 4 GPUs.
RECIPES = {
    "small": {"batch_size": 16, "epochs": 20, "lr": 3e-3},
    "paper": {"batch_size": 8, "epochs": 200, "lr": 1e-4},
}
recipe = RECIPES[size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="proteins per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="initial learning rate")
lr_ratio = (0.1 if size == "paper" else 0.0) if with_esm else 1.0
lr_ratio = nnet.option(
    "lr_ratio", lr_ratio, help="learning rate of the encoder, or of ESM alone, as a multiple of lr; 0 freezes it"
)
eval_period_epoch = math.ceil(epochs / 50)

proteins = nnet.datasets.Proteins(data, official="go", branch=branch, batch_size=batch_size, test_cutoff=test_cutoff)
training_dataset, evaluation_dataset, test_dataset = proteins.training, proteins.validation, proteins.test


def classifier(network):
    return nnet.models.ProteinClassifier(
        network,
        proteins,
        lr_ratio=1.0 if with_esm else lr_ratio,
        optimizer=nnet.AdamW(lr=lr),
        schedule=nnet.Plateau(decay=0.6, patience=5),
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: classifier(trained.network))
elif with_esm:
    sizes = NETWORKS[size] | {"edge_messages": edge_messages}
    model = classifier(nnet.networks.ESMGearNet(esm or ESM[size], lr_ratio=lr_ratio, **sizes))
else:
    model = classifier(nnet.networks.GearNet(**NETWORKS[size], edge_messages=edge_messages))
