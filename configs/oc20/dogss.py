"""DOGSS on OC20: relaxed positions, by differentiating through a minimiser of learned springs."""

import nnet

data = nnet.option("data", "sample", help="sample (generated), 10k, 100k, all, or your own folder, file or glob")
train = nnet.option("train", None, help="a file, folder or glob to train on, in place of data's")
source = {
    "task": "is2re",
    "train": train,
    "val": nnet.option("val", None, help="likewise to validate on; or val_ood_ads and the like"),
    "test": nnet.option("test", None, help="likewise to test on, or to predict"),
}
on_sample = data == "sample" and train is None
size = nnet.option("size", "small" if on_sample else "paper", "the network and its recipe", ("small", "paper"))
atom_init = nnet.option("atom_init", None, help="the path of an atom_init.json; without it the features are learned")
paper = size == "paper"

# size=paper is the example run of Yoon and Ulissi 2020, which was on other surfaces than OC20's.
NETWORKS = {
    "paper": {"channels": 236, "blocks": 12, "head_channels": 4, "steps": 150},
    "small": {"channels": 32, "blocks": 3, "head_channels": 4, "steps": 60},
}
batch_size = nnet.option("batch_size", 100 if paper else 16, help="structures per step, over all processes")
epochs = nnet.option("epochs", 20)
lr = nnet.option("lr", 0.039 if paper else 0.01, help="the peak learning rate")

training_dataset = nnet.datasets.OC20(data, "train", **source, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.OC20.parts(data, "val", **source, batch_size=batch_size)
test_dataset = nnet.datasets.OC20.parts(data, "test", **source, batch_size=batch_size)

model = nnet.models.RelaxedPositions(
    nnet.networks.DOGSS(**NETWORKS[size], element_features=atom_init),
    optimizer=nnet.AdamW(lr=lr, weight_decay=0.0),
    schedule=nnet.WarmupCosine(warmup_epochs=1),
    clip_norm=1.0,
)
