"""GearNet-Edge-IEConv on 1,195 folds, with the published recipe and its three test sets."""

import math

import nnet

data = nnet.option("data", None, help="the folder fold3d, or download")
size = nnet.option("size", "paper", "the network and its recipe", ("small", "paper"))
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint whose encoder to start from")
edge_messages = nnet.option("edge_messages", True, help="a pretrained encoder stays as it is")
ieconv = nnet.option("ieconv", True, help="likewise")

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "readout": "sum"},
}
RECIPES = {  # proteins in a batch, epochs
    "small": (16, 30),
    "paper": (8, 300),
}
batch_size, epochs = RECIPES[size]
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", 1e-3)
lr_ratio = nnet.option("lr_ratio", 1.0, help="the encoder's learning rate over the head's; 0 freezes it")
eval_period_epoch = math.ceil(epochs / 50)

proteins = nnet.datasets.Proteins(
    data,
    official="fold",
    batch_size=nnet.option("batch_size", batch_size, help="over all GPUs; the authors had 2 on each of 4"),
)
training_dataset, evaluation_dataset, test_dataset = proteins.training, proteins.validation, proteins.test


def task(network):
    return nnet.models.ProteinClassifier(
        network,
        proteins,
        head_norm=True,
        dropout=0.5,
        lr_ratio=lr_ratio,
        optimizer=nnet.SGD(lr=lr, momentum=0.98, weight_decay=5e-4),
        schedule=nnet.WarmupSteps(milestones=range(50, epochs, 50), decay=0.5),
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: task(trained.network))
else:
    model = task(nnet.networks.GearNetIEConv(**NETWORKS[size], edge_messages=edge_messages, ieconv=ieconv))
