"""An energy-conserving potential from your own calculations: energies, forces, and stress where it is labelled."""

from datetime import timedelta

import nnet

NETWORKS = {
    "small": {"blocks": 2, "channels": 32, "edge_channels": 64, "filter_channels": 16, "product_channels": 32},
    "medium": {"blocks": 3, "channels": 64, "edge_channels": 128, "filter_channels": 32, "product_channels": 48},
    "large": {"blocks": 4, "channels": 128, "edge_channels": 256, "filter_channels": 64, "product_channels": 96},
}
# `steps` is the length for an epoch of 100 steps. It grows with the square root of the data.
RECIPES = {
    "small": {"atoms_per_batch": 64, "lr": 1e-2, "weight_decay": 1e-2, "epochs": 0, "steps": 6_000},
    "medium": {"atoms_per_batch": 64, "lr": 5e-3, "weight_decay": 3e-3, "epochs": 0, "steps": 20_000},
    "large": {"atoms_per_batch": 256, "lr": 3e-3, "weight_decay": 3e-3, "epochs": 0, "steps": 20_000},
}
# recipe=1
FIRST_NETWORKS = {
    "small": {"blocks": 2, "channels": 32, "edge_channels": 64, "product_channels": 32},
    "medium": {"blocks": 3, "channels": 64, "edge_channels": 128, "product_channels": 64},
    "large": {"blocks": 4, "channels": 128, "edge_channels": 256, "product_channels": 128},
}
FIRST_RECIPES = {
    "small": {"atoms_per_batch": 64, "lr": 1e-2, "epochs": 25},
    "medium": {"atoms_per_batch": 128, "lr": 5e-3, "epochs": 100},
    "large": {"atoms_per_batch": 256, "lr": 3e-3, "epochs": 100},
}

data = nnet.option("data", None, help="a file, folder or glob of calculations")
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to fine-tune, ours or the authors'")
config = nnet.option("config", None, help="the config that defines the pretrained network, if it is your own class")
refit = nnet.option("refit", True, help="fit a pretrained model's reference energies to the new data")
forces = nnet.option(
    "forces",
    None,
    help="how forces are predicted: by default gradient, or as the pretrained model does; direct fails in dynamics",
    choices=("gradient", "direct"),
)
cutoff = nnet.option("cutoff", 5.0, help="radius of an atom's neighbourhood, in Å; a pretrained network keeps its own")
recipe = nnet.option("recipe", 2, help="1 is the network and training of nnet 0.1.0", choices=(1, 2), before=1)

extra_targets = nnet.option("extra_targets", "", help="further keys or columns to learn, such as charges,dipole")
extra_inputs = nnet.option("extra_inputs", "", help="keys or columns that the model is told, such as charge,spin")
energy_weight = nnet.option("energy_weight", 10.0, help="weight of the energy per atom in the loss; forces have 10")
stress_weight = nnet.option("stress_weight", 100.0, help="weight of the stress in the loss; forces have 10")
extra_weight = nnet.option("extra_weight", 1.0, help="weight of each extra target in the loss; forces have 10")
pooling = nnet.option(
    "pooling",
    "auto",
    help="whether extra targets of a whole structure grow with its size (sum) or not (mean)",
    choices=("auto", "sum", "mean"),
)
loss = nnet.option("loss", "l1", help="the error function of every label", choices=("l1", "mse", "huber"))
missing = nnet.option(
    "missing",
    "error",
    help="stop at a frame that lacks energy or forces, or mask that label",
    choices=("error", "mask"),
)


def force_field(network, default_forces="gradient", physical_limits=True, trained_inputs=()):
    force_method = forces or default_forces
    conservative = force_method == "gradient"
    model = nnet.models.ForceField(
        network,
        forces=force_method,
        physical_limits=conservative and physical_limits,
        per_atom=True,
        energy_weight=energy_weight,
        force_weight=10,
        stress_weight=stress_weight if conservative or network.has_stress_head else 0,
        missing=missing,
        loss=loss,
        extra_targets=extra_targets,
        extra_weight=None if extra_weight == 1 else extra_weight,
        pooling=pooling,
        extra_inputs=",".join([*trained_inputs, extra_inputs]),
        clip_norm=100,
    )
    model.main_metric = "loss"  # so that the best checkpoint is judged on all labels together
    return model


def force_field_like(trained):
    """Follow the pretrained model's settings. One that learned another task has none of them."""
    default_forces = getattr(trained, "forces", None) or "gradient"
    physical_limits = getattr(trained, "physical_limits", False)
    return force_field(trained.network, default_forces, physical_limits, getattr(trained, "extra_inputs", ()))


def size_option(default):
    return nnet.option("size", default, help="size of the network, with its recipe", choices=tuple(NETWORKS))


def size_like(network):
    """Return the size with the nearest width, or None if the network is no GauntNet."""
    if not isinstance(network, nnet.networks.GauntNet | nnet.networks.GauntNetV2):
        return None
    return min(NETWORKS, key=lambda size: abs(NETWORKS[size]["channels"] - network.feature_size))


if pretrained:
    model = nnet.fine_tuning(pretrained, force_field_like, refit=refit, config=config)
    size = size_option((recipe == 2 and size_like(model.network)) or "medium")
elif config:
    raise nnet.UserError("config= says how to open pretrained=, which is not given. Add that, or use -c CONFIG.")
else:
    size = size_option("medium")
    kind, sizes = (nnet.networks.GauntNetV2, NETWORKS) if recipe == 2 else (nnet.networks.GauntNet, FIRST_NETWORKS)
    model = force_field(kind(**sizes[size], cutoff=cutoff, force_head=forces == "direct"))

if recipe == 2 and size_like(model.network):  # it was chosen on GauntNets, so other networks keep the first
    defaults = RECIPES[size]
    optimizer_class = nnet.SOAP
    ema_tau = 0.999  # long, so that a checkpoint from before the end is good where noisy labels are overfitted
else:
    defaults = FIRST_RECIPES[size] | {"weight_decay": 1e-3} | ({"lr": 2e-3} if pretrained else {})
    optimizer_class = nnet.Muon
    ema_tau = 0.99

atoms_per_batch = defaults["atoms_per_batch"]
lr = nnet.option("lr", defaults["lr"], help="peak learning rate")
minutes = nnet.option("minutes", 0.0, help="time to train for, in place of epochs=; the whole schedule fits into it")
passes = nnet.option("epochs", 0 if minutes else defaults["epochs"], help="passes over the data; 0 suits them to it")
if minutes and passes:
    raise nnet.UserError(f"give either epochs= or minutes=, and not both. Here they are {passes} and {minutes:g}.")


def epochs_that_suit(steps_per_epoch):
    return max(round(RECIPES[size]["steps"] * (steps_per_epoch / 100) ** 0.5 / steps_per_epoch), 1)


epochs = timedelta(minutes=minutes) if minutes else passes or epochs_that_suit
if not passes:  # an epoch may be a few steps, and a run thousands of epochs
    eval_period_step = saving_period_step = 500
    eval_period_epoch = saving_period_epoch = 0

model.optimizer = optimizer_class(lr=lr, weight_decay=defaults["weight_decay"])
if optimizer_class is nnet.Muon and passes:
    model.schedule = nnet.WarmupCosine(warmup_epochs=passes / 50)
else:
    model.schedule = nnet.WarmupLinear()

train = nnet.option("train", None, help="a file, folder or glob to train on, in place of the training set of data=")
val = nnet.option("val", None, help="a file, folder or glob to validate on")
test = nnet.option("test", None, help="a file, folder or glob to test on")
calculations = nnet.datasets.Calculations(
    data,
    train=train,
    val=val,
    test=test,
    validation_share=nnet.option("validation_share", 0.1, help="fraction held out if there are no validation files"),
    split_seed=nnet.option("split_seed", 0, help="seed that chooses the frames to hold out for validation"),
    drop=nnet.option("drop", False, help="leave out the frames that fail the data check, instead of stopping"),
    units=nnet.option("units", None, help="units of files that state none, such as kcal/mol, Hartree,Bohr or eV,-kbar"),
    energy_key=nnet.option("energy_key", None, help="name of the energy in your files; by default nnet looks for it"),
    forces_key=nnet.option("forces_key", None, help="name of the forces in your files; by default nnet looks for them"),
    stress_key=nnet.option("stress_key", None, help="name of the stress in your files; by default nnet looks for it"),
    virial_key=nnet.option("virial_key", None, help="name of the virial in your files; by default nnet looks for it"),
    fields=f"{extra_targets},{extra_inputs}",
    head=nnet.option("head", None, help="the head that the frames belong to, in place of their own head key"),
    batch_size=nnet.option("batch_size", 0, help=f"frames per step; 0 takes about {atoms_per_batch} atoms"),
    atoms_per_batch=atoms_per_batch,
)
training_dataset, evaluation_dataset, test_dataset = calculations.training, calculations.validation, calculations.test
if test and not (data or train or val):  # only a test set to score
    evaluation_dataset = None

replay = nnet.option("replay", None, help="earlier data to keep training on; units= and the keys do not apply to it")
replay_share = nnet.option("replay_share", 0.5, help="fraction of the training frames that come from replay=")
replay_head = nnet.option("replay_head", None, help="a head of its own for replay=, if its level of theory differs")
if replay:
    replayed = nnet.datasets.Structures(replay, head=replay_head)
    training_dataset = nnet.Mixture([training_dataset, replayed], weights=[1 - replay_share, replay_share])
elif replay_head or replay_share != 0.5:
    raise nnet.UserError("replay_head= and replay_share= describe replay=, which is not given. Add that.")
