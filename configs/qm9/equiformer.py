"""Equiformer on QM9: one property of small organic molecules."""

import nnet

UNITS = nnet.datasets.QM9.UNITS
data = nnet.option("data", "qm9", help="qm9 to download it; or its archive, a folder of its files, or an extxyz file")
target = nnet.option(
    "target", "U0", help="property to learn; U0, U, H and G are learned as atomisation energies", choices=tuple(UNITS)
)
size = nnet.option("size", "paper", help="size of the network, with its recipe", choices=("small", "paper"))
is_energy = target in ("U0", "U", "H", "G")
bessel = is_energy or target in ("r2", "zpve")

NETWORKS = {
    # Liao and Smidt 2023.
    "paper": {
        "blocks": 6,
        "features": "128x0e+64x1e+32x2e",
        "harmonics": "1x0e+1x1e+1x2e",
        "head_features": "32x0e+16x1e+8x2e",
        "hidden_features": "384x0e+192x1e+96x2e",
        "basis": "bessel" if bessel else "gaussian",
        "basis_size": 8 if bessel else 128,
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
    "paper": {"batch_size": 128, "epochs": 300, "lr": 5e-4, "warmup_epochs": 5, "dropout": True},
    "paper_energy": {"batch_size": 64, "epochs": 600, "lr": 1.5e-4, "warmup_epochs": 5, "dropout": False},
    "small": {"batch_size": 16, "epochs": 4, "lr": 3e-3, "warmup_epochs": 0.5, "dropout": False},
}
recipe = RECIPES["paper_energy" if size == "paper" and is_energy else size]

batch_size = nnet.option("batch_size", recipe["batch_size"], help="molecules per step, over all processes")
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
dropout = nnet.option("dropout", recipe["dropout"], help="in training, drop 20% of attention weights, or 10% for r2")
attention_dropout = 0.1 if target == "r2" else 0.2
ema_tau = 0.99 if size == "small" else None

training_dataset = nnet.datasets.QM9(data, "train", target=target, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.QM9(data, "val", target=target, batch_size=batch_size)
test_dataset = nnet.datasets.QM9(data, "test", target=target, batch_size=batch_size)

floor = 1e-6 / max(lr, 1e-6)  # the learning rate rises from 1e-6, and falls back to it
optimizer_class = nnet.Muon if size == "small" else nnet.AdamW
model = nnet.models.Property(
    nnet.networks.Equiformer(
        **NETWORKS[size],
        heads=4,
        max_neighbors=None,
        elements=(1, 6, 7, 8, 9),
        tags=False,
        attention_dropout=attention_dropout if dropout else 0.0,
    ),
    target=target,
    unit=UNITS[target],
    extensive=target not in ("mu", "homo", "lumo", "gap"),
    optimizer=optimizer_class(lr=lr, weight_decay=0.0 if is_energy else 5e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=recipe["warmup_epochs"], warmup_factor=floor, final_factor=floor),
)
