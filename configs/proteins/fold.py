"""GearNet-Edge-IEConv on 1,195 folds, with the published recipe and its three test sets."""

import math

import nnet

data = nnet.option("data", None, help="path of the dataset's folder fold3d, or download to fetch it")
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
ieconv = nnet.option(
    "ieconv", not with_esm, help="add intrinsic-extrinsic convolutions (IEConv); ignored with pretrained="
)
if ieconv and with_esm:
    raise nnet.UserError("ESM-GearNet has no IEConv. Leave out ieconv=.")

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "readout": "sum"},
}
# The paper's batch is 2 proteins on each of 4 GPUs.
RECIPES = {
    "small": {"batch_size": 16, "epochs": 30, "lr": 1e-3},
    "paper": {"batch_size": 8, "epochs": 300, "lr": 1e-3},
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

proteins = nnet.datasets.Proteins(data, official="fold", batch_size=batch_size)
training_dataset, evaluation_dataset, test_dataset = proteins.training, proteins.validation, proteins.test


def classifier(network):
    return nnet.models.ProteinClassifier(
        network,
        proteins,
        head_norm=True,
        dropout=0.5,
        lr_ratio=1.0 if with_esm else lr_ratio,
        optimizer=nnet.SGD(lr=lr, momentum=0.98, weight_decay=5e-4),
        schedule=nnet.WarmupSteps(milestones=range(50, epochs, 50), decay=0.5),
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: classifier(trained.network))
elif with_esm:
    sizes = NETWORKS[size] | {"edge_messages": edge_messages}
    model = classifier(nnet.networks.ESMGearNet(esm or ESM[size], lr_ratio=lr_ratio, **sizes))
else:
    model = classifier(nnet.networks.GearNetIEConv(**NETWORKS[size], edge_messages=edge_messages, ieconv=ieconv))
