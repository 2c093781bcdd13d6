"""Equiformer on MD17 or rMD17: energies and gradient forces of one molecule."""

import nnet

data = nnet.option("data", "md17", help="md17 or rmd17 downloads it; or an npz or extxyz, or a folder of them")
molecule = nnet.option("molecule", "aspirin", choices=nnet.datasets.MD17.MOLECULES)
size = nnet.option("size", "paper", "paper has degrees up to 2, and paper_l3 up to 3", ("small", "paper", "paper_l3"))
paper = size != "small"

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
RECIPES = {  # batch size, epochs, rate, weight of the forces
    "paper": (8, 1500, 5e-4, {"malonaldehyde": 100, "naphthalene": 20, "uracil": 20}.get(molecule, 80)),
    "paper_l3": (5, 2000, 2e-4, 80 if molecule in ("benzene", "ethanol") else 100),
    "small": (8, 10, 5e-3, 80),
}
batch_size, epochs, lr, force_weight = RECIPES[size]
batch_size = nnet.option("batch_size", batch_size, help="frames per step, over all processes")
epochs = nnet.option("epochs", epochs)
lr = nnet.option("lr", 1e-4 if paper and molecule == "benzene" else lr, help="the peak learning rate")
test_frames = nnet.option("test_frames", 0 if paper else 1000, help="the most to test on; 0 is all the rest")
ema_tau = None if paper else 0.99

training_dataset = nnet.datasets.MD17(data, "train", molecule=molecule, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.MD17(data, "val", molecule=molecule, batch_size=max(batch_size, 16))
test_dataset = nnet.datasets.MD17(data, "test", molecule=molecule, most=test_frames, batch_size=max(batch_size, 16))

floor = 1e-6 / max(lr, 1e-6)  # the rate rises from 1e-6, and falls back to it
model = nnet.models.ForceField(
    nnet.networks.Equiformer(**NETWORKS[size], heads=4, max_neighbors=None, elements=range(64), tags=False),
    forces="gradient",
    force_weight=force_weight,
    optimizer=(nnet.AdamW if paper else nnet.Muon)(lr=lr, weight_decay=1e-6),
    schedule=nnet.WarmupCosine(warmup_epochs=10 if paper else 0.5, warmup_factor=floor, final_factor=floor),
)
