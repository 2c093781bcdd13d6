"""Equiformer on QM9: one property of small organic molecules."""

import nnet

UNITS = nnet.datasets.QM9.UNITS
data = nnet.option("data", "qm9", help="qm9 downloads it; or its archive, a folder of its files, or an extxyz")
target = nnet.option("target", "U0", "U0, U, H and G are learned less their atoms' values", tuple(UNITS))
size = nnet.option("size", "paper", "the network and its recipe", ("small", "paper"))
paper, is_energy = size == "paper", target in ("U0", "U", "H", "G")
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

batch_size = nnet.option("batch_size", (64 if is_energy else 128) if paper else 16, help="molecules per step, in all")
epochs = nnet.option("epochs", (600 if is_energy else 300) if paper else 4)
lr = nnet.option("lr", (1.5e-4 if is_energy else 5e-4) if paper else 3e-3, help="the peak learning rate")
dropout = nnet.option("dropout", paper and not is_energy, help="drop attention weights")
ema_tau = None if paper else 0.99

training_dataset = nnet.datasets.QM9(data, "train", target=target, batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.QM9(data, "val", target=target, batch_size=batch_size)
test_dataset = nnet.datasets.QM9(data, "test", target=target, batch_size=batch_size)

floor = 1e-6 / max(lr, 1e-6)  # the rate rises from 1e-6, and falls back to it
model = nnet.models.Property(
    nnet.networks.Equiformer(
        **NETWORKS[size],
        heads=4,
        max_neighbors=None,
        elements=(1, 6, 7, 8, 9),
        tags=False,
        attention_dropout=(0.1 if target == "r2" else 0.2) if dropout else 0.0,
    ),
    target=target,
    unit=UNITS[target],
    extensive=target not in ("mu", "homo", "lumo", "gap"),
    optimizer=(nnet.AdamW if paper else nnet.Muon)(lr=lr, weight_decay=0.0 if is_energy else 5e-3),
    schedule=nnet.WarmupCosine(warmup_epochs=5 if paper else 0.5, warmup_factor=floor, final_factor=floor),
)
