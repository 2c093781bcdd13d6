"""GearNet on enzyme function: 538 EC terms, with the published recipe."""

import math

import nnet

data = nnet.option("data", None, help="the folder EnzymeCommission, or download")
size = nnet.option("size", "paper", "the network and its recipe", ("small", "paper"))
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint whose encoder to start from")
edge_messages = nnet.option("edge_messages", True, help="GearNet-Edge; a pretrained encoder stays as it is")

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "readout": "sum"},
}
RECIPES = {  # proteins in a batch, epochs, rate
    "small": (16, 20, 3e-3),
    "paper": (8, 50 if edge_messages else 200, 1e-4),
}
batch_size, epochs, lr = RECIPES[size]
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", lr)
lr_ratio = nnet.option("lr_ratio", 1.0, help="the encoder's learning rate over the head's; 0 freezes it")
eval_period_epoch = math.ceil(epochs / 50)

proteins = nnet.datasets.Proteins(
    data,
    official="ec",
    batch_size=nnet.option("batch_size", batch_size, help="over all GPUs; the authors had 2 on each of 4"),
    test_cutoff=nnet.option("test_cutoff", 0.95, "of identity to the training set", (0.3, 0.4, 0.5, 0.7, 0.95)),
)
training_dataset, evaluation_dataset, test_dataset = proteins.training, proteins.validation, proteins.test


def task(network):
    return nnet.models.ProteinClassifier(
        network,
        proteins,
        lr_ratio=lr_ratio,
        optimizer=nnet.AdamW(lr=lr),
        schedule=nnet.Plateau(decay=0.6, patience=5),
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: task(trained.network))
else:
    model = task(nnet.networks.GearNet(**NETWORKS[size], edge_messages=edge_messages))
