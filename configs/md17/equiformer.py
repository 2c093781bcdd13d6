"""Equiformer on MD17 or rMD17: energies and gradient forces of one molecule."""

import nnet

data = nnet.option("data", "md17", help="md17 or rmd17 to download it; or an npz or extxyz file, or a folder of them")
molecule = nnet.option("molecule", "aspirin", help="the molecule to learn", choices=nnet.datasets.MD17.MOLECULES)
size = nnet.option(
    "size",
    "paper",
    help="size of the network, with its recipe; paper has degrees up to 2, and paper_l3 up to 3",
    choices=("small", "paper", "paper_l3"),
)

NETWORKS = {
    # Liao and Smidt 2023.
    "paper": {
        "blocks": 6,
        "features": "128x0e+64x1e+32x2e",
        "harmonics": "1x0e+1x1e+1x2e",
        "head_features": "32x0e+16x1e+8x2e",
        "hidden_features": "384x0e+192x1e+96x2e",
        "basis": "exp",
        "basis_size": 32,
    },
    "paper_l3": {
        "blocks": 6,
        "features": "128x0e+64x1e+64x2e+32x3e",
        "harmonics": "1x0e+1x1e+1x2e+1x3e",
        "head_features": "32x0e+16x1e+16x2e+8x3e",
        "hidden_features": "384x0e+192x1e+192x2e+96x3e",
        "basis": "exp",
        "basis_size": 32,
    },
    "small": {
        "blocks": 2,
        "features": "32x0e+16x1e",
        "harmonics": "1x0e+1x1e",
        "head_features": "8x0e+4x1e",
        "hidden_features": "96x0e+48x1e",
        "output_features": "64x0e",
        "basis": "exp",
        "basis_size": 32,
        "radial_widths": (32, 32),
    },
}
RECIPES = {
    "paper": {"batch_size": 8, "epochs": 1500, "lr": 5e-4, "warmup_epochs": 10, "force_weight": 80},
    "paper_l3": {"batch_size": 5, "epochs": 2000, "lr": 2e-4, "warmup_epochs": 10, "force_weight": 100},
    "small": {"batch_size": 8, "epochs": 10, "lr": 5e-3, "warmup_epochs": 0.5, "force_weight": 80},
}
# Where the published recipe for one molecule differs.
EXCEPTIONS = {
    ("paper", "benzene"): {"lr": 1e-4},
    ("paper", "malonaldehyde"): {"force_weight": 100},
    ("paper", "naphthalene"): {"force_weight": 20},
    ("paper", "uracil"): {"force_weight": 20},
    ("paper_l3", "benzene"): {"lr": 1e-4, "force_weight": 80},
    ("paper_l3", "ethanol"): {"force_weight": 80},
}
recipe = RECIPES[size] | EXCEPTIONS.get((size, molecule), {})

batch_size = nnet.option("batch_size", recipe["batch_size"], help="frames per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
test_frames = nnet.option(
    "test_frames", 1000 if size == "small" else 0, help="the most frames to test on; 0 takes all that are left"
)
ema_tau = 0.99 if size == "small" else None

training_dataset = nnet.datasets.MD17(data, "train", molecule=molecule, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.MD17(data, "val", molecule=molecule, batch_size=max(batch_size, 16))
test_dataset = nnet.datasets.MD17(data, "test", molecule=molecule, most=test_frames, batch_size=max(batch_size, 16))

floor = 1e-6 / max(lr, 1e-6)  # the learning rate rises from 1e-6, and falls back to it
optimizer_class = nnet.Muon if size == "small" else nnet.AdamW
model = nnet.models.ForceField(
    nnet.networks.Equiformer(**NETWORKS[size], heads=4, max_neighbors=None, elements=range(64), tags=False),
    forces="gradient",
    force_weight=recipe["force_weight"],
    optimizer=optimizer_class(lr=lr, weight_decay=1e-6),
    schedule=nnet.WarmupCosine(warmup_epochs=recipe["warmup_epochs"], warmup_factor=floor, final_factor=floor),
)
