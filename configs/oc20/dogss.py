"""DOGSS on OC20: relaxed positions, by differentiating through a minimiser of learned springs."""

import nnet

oc20 = nnet.datasets.OC20Options("is2re")  # declares data=, train=, val= and test=
default_size = "small" if oc20.on_sample else "paper"
size = nnet.option("size", default_size, help="size of the network, with its recipe", choices=("small", "paper"))
atom_init = nnet.option("atom_init", None, help="an atom_init.json of element features; by default they are learned")

# size=paper is the example run of Yoon and Ulissi 2020, which was on other surfaces than OC20's.
NETWORKS = {
    "paper": {"channels": 236, "blocks": 12, "head_channels": 4, "steps": 150},
    "small": {"channels": 32, "blocks": 3, "head_channels": 4, "steps": 60},
}
RECIPES = {
    "paper": {"batch_size": 100, "epochs": 20, "lr": 0.039},
    "small": {"batch_size": 16, "epochs": 20, "lr": 0.01},
}
recipe = RECIPES[size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="structures per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")

training_dataset, evaluation_dataset, test_dataset = oc20.datasets(batch_size)

model = nnet.models.RelaxedPositions(
    nnet.networks.DOGSS(**NETWORKS[size], element_features=atom_init),
    optimizer=nnet.AdamW(lr=lr, weight_decay=0.0),
    schedule=nnet.WarmupCosine(warmup_epochs=1),
    clip_norm=1.0,
)
