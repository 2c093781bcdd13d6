"""An energy-conserving potential from your own calculations: energies, forces, and stress where it is labelled."""

import nnet

data = nnet.option("data", None, help="a file, folder or glob of calculations")
size = nnet.option("size", "medium", "the network and its recipe", ("small", "medium", "large"))
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to fine-tune, ours or the authors'")
refit = nnet.option("refit", True, help="move a pretrained model's reference energies to these data")
forces = nnet.option(
    "forces", None, "default: gradient, or as pretrained; direct ones fail in dynamics", ("gradient", "direct")
)

NETWORKS = {
    "small": {"blocks": 2, "max_degree": 3, "channels": 32, "edge_channels": 64, "product_channels": 32},
    "medium": {"blocks": 3, "max_degree": 3, "channels": 64, "edge_channels": 128, "product_channels": 64},
    "large": {"blocks": 4, "max_degree": 3, "channels": 128, "edge_channels": 256, "product_channels": 128},
}
RECIPES = {  # atoms in a batch, epochs, rate
    "small": (64, 25, 1e-2),
    "medium": (128, 100, 5e-3),
    "large": (256, 100, 3e-3),
}
atoms_per_batch, epochs, lr = RECIPES[size]
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", 2e-3 if pretrained else lr, help="the peak learning rate")
cutoff = nnet.option("cutoff", 5.0, help="in Å; a pretrained network keeps its own")
ema_tau = 0.99

calculations = nnet.datasets.Calculations(
    data,
    train=nnet.option("train", None, help="a file, folder or glob to train on, in place of data's"),
    val=nnet.option("val", None, help="likewise to validate on"),
    test=nnet.option("test", None, help="likewise to test on"),
    validation_share=nnet.option("validation_share", 0.1, help="held out if there are no validation files"),
    split_seed=nnet.option("split_seed", 0),
    drop=nnet.option("drop", False, help="leave out the frames that would stop the run"),
    units=nnet.option("units", None, help="of files that state none, such as kcal/mol, Hartree,Bohr or eV,-kbar"),
    energy_key=nnet.option("energy_key", None, help="the name of the energy, if it is not found or is in doubt"),
    forces_key=nnet.option("forces_key", None),
    stress_key=nnet.option("stress_key", None),
    virial_key=nnet.option("virial_key", None),
    batch_size=nnet.option("batch_size", 0, help=f"frames per step; 0 takes about {atoms_per_batch} atoms"),
    atoms_per_batch=atoms_per_batch,
)
training_dataset, evaluation_dataset, test_dataset = calculations.training, calculations.validation, calculations.test

energy_weight = nnet.option("energy_weight", 10.0, help="in the loss, on the error per atom; that of the forces is 10")
stress_weight = nnet.option("stress_weight", 100.0, help="likewise")
missing = nnet.option("missing", "error", "mask lets a frame lack its energy or forces", ("error", "mask"))


def task(network, trained=None):
    chosen = forces or getattr(trained, "forces", None) or "gradient"
    model = nnet.models.ForceField(
        network,
        forces=chosen,
        physical_limits=chosen == "gradient" and getattr(trained, "physical_limits", trained is None),
        per_atom=True,
        energy_weight=energy_weight,
        force_weight=10,
        stress_weight=stress_weight if chosen == "gradient" or network.has_stress_head else 0,
        missing=missing,
        optimizer=nnet.Muon(lr=lr, weight_decay=1e-3),
        schedule=nnet.WarmupCosine(warmup_epochs=epochs / 50),
        clip_norm=100,
    )
    model.main_metric = "loss"  # the best checkpoint is good in every label that there is
    return model


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: task(trained.network, trained), refit=refit)
else:
    model = task(nnet.networks.GauntNet(**NETWORKS[size], cutoff=cutoff, force_head=forces == "direct"))
