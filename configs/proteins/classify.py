"""A classifier of your own proteins: a folder of PDB or mmCIF files with a labels.csv."""

import nnet

data = nnet.option("data", None, help="a folder with a labels.csv: file, label, and if you like split")
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint whose encoder to start from")
released = str(pretrained).endswith(".pth")  # as the authors' files do
size = nnet.option("size", "paper" if released else "small", "the network and its recipe", ("small", "paper"))

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "edge_messages": True, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "edge_messages": True, "readout": "sum"},
}
RECIPES = {  # proteins in a batch, epochs, rate
    "small": (16, 20, 6e-3),
    "paper": (8, 50, 3e-4),
}
batch_size, epochs, lr = RECIPES[size]
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", lr, help="the peak learning rate")
lr_ratio = 0.1 if pretrained and size == "paper" else 1.0
lr_ratio = nnet.option("lr_ratio", lr_ratio, help="the encoder's rate over the head's; 0 freezes it")

proteins = nnet.datasets.Proteins(
    data,
    column=nnet.option("column", None, help="the column of labels.csv to learn, if it is not label or labels"),
    batch_size=nnet.option("batch_size", batch_size, help="over all GPUs; give each at least 2"),
    training_share=nnet.option("training_share", 1.0, help="train on this part of the training set"),
    split_seed=nnet.option("split_seed", 0, help="of that part, and of the split if labels.csv has none"),
)
training_dataset, evaluation_dataset, test_dataset = proteins.training, proteins.validation, proteins.test


def task(network):
    return nnet.models.ProteinClassifier(
        network,
        proteins,
        head_widths=[network.width],
        embedding_norm=True,
        dropout=0.2,
        label_smoothing=0.1,
        noise=0.1,
        masking=1.0 if lr_ratio else 0.0,  # a frozen encoder could not learn to do without types
        cropping=0.1,
        lr_ratio=lr_ratio,
        optimizer=nnet.Muon(lr=lr, weight_decay=0.05),
        schedule=nnet.WarmupCosine(warmup_epochs=epochs / 20),
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: task(trained.network))
else:
    model = task(nnet.networks.GearNet(**NETWORKS[size]))
