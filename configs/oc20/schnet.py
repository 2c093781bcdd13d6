"""SchNet on OC20, as the baseline of Chanussot et al. 2021."""

import math

import torch

import nnet

task = nnet.option("task", "s2ef", "energy and forces, or the relaxed energy", ("s2ef", "is2re"))
data = nnet.option(
    "data", "sample", help="sample (generated), an official size such as 200k, or your own folder, file or glob"
)
train = nnet.option("train", None, help="a file, folder or glob to train on, in place of data's")
source = {
    "task": task,
    "train": train,
    "val": nnet.option("val", None, help="likewise to validate on; or val_ood_ads and the like"),
    "test": nnet.option("test", None, help="likewise to test on, or to predict"),
    "energy_key": nnet.option("energy_key", None, help="the name of the energy in your files"),
    "forces_key": nnet.option("forces_key", "forces", help="the name of the forces in your files"),
}
on_sample = data == "sample" and train is None

# The published runs, by training set. Their batches were per GPU.
RUNS = {  # channels, filters, blocks, basis size; rate, batch size, epochs, weight of the forces
    ("s2ef", "200k"): ((1024, 256, 3, 200), (5e-4, 32, 30, 100)),
    ("s2ef", "2M"): ((1024, 256, 5, 200), (1e-4, 24, 30, 100)),
    ("s2ef", "all"): ((1024, 256, 5, 200), (1e-4, 20, 15, 30)),
    ("s2ef", "small"): ((64, 64, 3, 32), (3e-3, 4, 5, 30)),
    ("is2re", "10k"): ((256, 128, 3, 100), (5e-3, 64, 30, 0)),
    ("is2re", "all"): ((384, 128, 4, 100), (1e-3, 64, 30, 0)),
    ("is2re", "small"): ((64, 64, 3, 32), (3e-3, 8, 20, 0)),
}
sizes = "small", "paper", *(name for kind, name in RUNS if kind == task and name != "small")
published = next((name for name in sizes[2:] if name.lower() in data.lower().split("/")), "all")
size = nnet.option("size", "small" if on_sample else published, "paper is the run on that much data, or on all", sizes)
run = published if size == "paper" else size
(channels, filters, blocks, basis_size), (lr, batch_size, epochs, force_weight) = RUNS[task, run]

batch_size = nnet.option("batch_size", batch_size, help="structures per step, over all processes")
if batch_size < 1:
    raise nnet.UserError("batch_size must be at least 1.")
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", lr, help="the peak learning rate")
# In edges. A GPU that runs out of memory lowers the budget by itself. On a CPU, the system kills the process instead.
micro_batch_budget = None if torch.cuda.is_available() else 50_000
eval_steps = math.ceil(10_000 / batch_size)  # a fixed subset during training; --mode evaluation scores everything
eval_period_step = 5000 if task == "s2ef" else 0
saving_period_step = 1000

training_dataset = nnet.datasets.OC20(data, "train", **source, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.OC20.parts(data, "val", **source, batch_size=batch_size)
test_dataset = nnet.datasets.OC20.parts(data, "test", **source, batch_size=batch_size)

# For --mode relaxation, unless it is given --input.
relax = nnet.option("relax", "sample" if on_sample else None, help="IS2RE structures to relax: a path, or val_id")
relaxation_dataset = relax and nnet.datasets.OC20(relax, "val", task="is2re", val=relax, batch_size=max(batch_size, 32))
checked = nnet.option("relax_in_validation", 0, help="how many of those to relax at each validation")
if checked and not (relax and task == "s2ef"):
    raise nnet.UserError("relax_in_validation needs task=s2ef, and structures named by relax=.")
callbacks = [nnet.RelaxationCheck(relaxation_dataset, checked)] if checked else []

network = nnet.networks.SchNet(channels=channels, filters=filters, blocks=blocks, basis_size=basis_size)
# The published runs divide the rate by ten at two or three milestones; these places are ours.
steps = nnet.WarmupSteps(warmup_epochs=0.1 * epochs, milestones=(0.5 * epochs, 0.75 * epochs))
training = {
    "optimizer": (nnet.Muon if size == "small" else nnet.AdamW)(lr=lr, weight_decay=0.0),
    "schedule": nnet.WarmupCosine(warmup_epochs=0.5) if size == "small" else steps,
}
if task == "s2ef":
    # The published weights are of the mean absolute component. Ours is of the error's length, about twice that.
    model = nnet.models.ForceField(network, forces="gradient", force_weight=force_weight / 2, **training)
else:
    model = nnet.models.RelaxedEnergy(network, **training)
