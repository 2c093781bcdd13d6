"""CGCNN on OC20, as the baseline of Chanussot et al. 2021."""

import math

import nnet

task = nnet.option("task", "s2ef", help="predict energy and forces, or the relaxed energy", choices=("s2ef", "is2re"))
# This declares data=, train=, val= and test=, and an option for each keyword.
oc20 = nnet.datasets.OC20Options(task, energy_key=None, forces_key="forces")
atom_init = nnet.option("atom_init", None, help="an atom_init.json of element features; by default they are learned")

# The published runs are named for their training sets. Their batch sizes were per GPU.
NETWORKS = {
    "s2ef": {
        "200k": {"channels": 128, "blocks": 2, "head_channels": 128, "head_layers": 3, "basis_size": 100},
        "2M": {"channels": 384, "blocks": 3, "head_channels": 128, "head_layers": 3, "basis_size": 100},
        "all": {"channels": 512, "blocks": 3, "head_channels": 128, "head_layers": 3, "basis_size": 100},
        "small": {"channels": 32, "blocks": 2, "head_channels": 64, "head_layers": 2, "basis_size": 32},
    },
    "is2re": {
        "10k": {"channels": 128, "blocks": 5, "head_channels": 256, "head_layers": 4, "basis_size": 100},
        "all": {"channels": 384, "blocks": 6, "head_channels": 512, "head_layers": 4, "basis_size": 100},
        "small": {"channels": 32, "blocks": 2, "head_channels": 64, "head_layers": 2, "basis_size": 32},
    },
}
RECIPES = {
    "s2ef": {
        "200k": {"batch_size": 32, "epochs": 50, "lr": 5e-4, "force_weight": 10},
        "2M": {"batch_size": 8, "epochs": 20, "lr": 1e-3, "force_weight": 10},
        "all": {"batch_size": 24, "epochs": 20, "lr": 5e-4, "force_weight": 10},
        "small": {"batch_size": 8, "epochs": 8, "lr": 5e-3, "force_weight": 30},
    },
    "is2re": {
        "10k": {"batch_size": 64, "epochs": 20, "lr": 1e-2},
        "all": {"batch_size": 32, "epochs": 20, "lr": 1e-2},
        "small": {"batch_size": 16, "epochs": 20, "lr": 5e-3},
    },
}

published = [name for name in RECIPES[task] if name != "small"]
named_by_data = [name for name in published if name.lower() in oc20.data.lower().split("/")]
paper_size = named_by_data[0] if named_by_data else "all"
size = nnet.option(
    "size",
    "small" if oc20.on_sample else paper_size,
    help="size of the network, with its recipe; paper is the published run on the set in data=, or on all",
    choices=("small", "paper", *published),
)
if size == "paper":
    size = paper_size
recipe = RECIPES[task][size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="structures per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")

training_dataset, evaluation_dataset, test_dataset = oc20.datasets(batch_size)
relaxation_dataset = oc20.relaxation_dataset(batch_size)  # declares relax=

to_relax = nnet.option("relax_in_validation", 0, help="number of structures from relax= to relax at each validation")
if to_relax and (relaxation_dataset is None or task != "s2ef"):
    raise nnet.UserError("relax_in_validation needs task=s2ef, and structures named by relax=.")
callbacks = [nnet.RelaxationCheck(relaxation_dataset, to_relax)] if to_relax else []

eval_steps = math.ceil(10_000 / batch_size)  # a fixed subset during training; --mode evaluation scores everything
eval_period_step = 5000 if task == "s2ef" else 0
saving_period_step = 1000

network = nnet.networks.CGCNN(**NETWORKS[task][size], element_features=atom_init)
if size == "small":
    training = {"optimizer": nnet.Muon(lr=lr, weight_decay=0.0), "schedule": nnet.WarmupCosine(warmup_epochs=0.5)}
else:
    # The published runs divide the learning rate by ten at two or three milestones. We chose where these lie.
    steps = nnet.WarmupSteps(warmup_epochs=0.1 * epochs, milestones=(0.5 * epochs, 0.75 * epochs))
    training = {"optimizer": nnet.AdamW(lr=lr, weight_decay=0.0), "schedule": steps}

if task == "s2ef":
    # The published loss is the mean absolute error of a component. Ours is the error's length, about twice that.
    model = nnet.models.ForceField(network, forces="gradient", force_weight=recipe["force_weight"] / 2, **training)
else:
    model = nnet.models.RelaxedEnergy(network, **training)
