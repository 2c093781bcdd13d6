"""Pre-training GearNet on structures without labels. Its run folder is then another config's pretrained=."""

import nnet

data = nnet.option("data", None, help="a folder, zip or tar of structures, or download for AlphaFold DB")
task = nnet.option("task", "multiview", "what to learn", ("multiview", "residue_type", "distance", "angle", "dihedral"))
size = nnet.option("size", "small", "the network and its recipe", ("small", "paper"))
ieconv = nnet.option("ieconv", False, help="the encoder of fold.py in place of GearNet-Edge")
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint whose encoder to start from")

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "edge_messages": True, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "edge_messages": True, "readout": "sum"},
}
RECIPES = {  # proteins in a batch, epochs, rate. The authors had a quarter of a batch on each of 4 GPUs
    "small": (16, 10, 6e-3),
    "paper": (512 if task == "distance" else 384, 50, 1e-3),
    "paper_ieconv": (96 if task == "multiview" else 128, 100, 1e-3),
}
batch_size, epochs, lr = RECIPES["paper_ieconv" if size == "paper" and ieconv else size]
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", lr)

proteins = nnet.datasets.Proteins(
    data,
    labelled=False,
    official="alphafold",
    species=nnet.option("species", "all", help="which of AlphaFold DB to download, such as ecoli+yeast"),
    batch_size=nnet.option("batch_size", batch_size, help="over all GPUs"),
    column=nnet.option("column", None, help="as for classify.py, so that both hold out the same structures"),
    split_seed=nnet.option("split_seed", 0, help="likewise"),
)
training_dataset, evaluation_dataset = proteins.training, proteins.validation

training = {"optimizer": nnet.AdamW(lr=lr)}
if size == "small":
    training = {
        "optimizer": nnet.Muon(lr=lr, weight_decay=0.05),
        "schedule": nnet.WarmupCosine(warmup_epochs=epochs / 20),
    }


def around(network):
    if task == "multiview":
        return nnet.models.MultiviewContrast(network, **training)
    return nnet.models.SelfPrediction(network, task, **training)


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: around(trained.network))
else:
    model = around((nnet.networks.GearNetIEConv if ieconv else nnet.networks.GearNet)(**NETWORKS[size]))
