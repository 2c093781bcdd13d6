"""New views of a scene with NeRF, as Implicitron trains it. The published size takes days; grid.py takes minutes."""

import nnet

data = nnet.option("data", None, help="a folder of posed photographs; by default a small generated scene")
size = nnet.option("size", "paper" if data else "small", "the network and its recipe", ("small", "paper", "co3d"))
code_width = nnet.option(
    "code_width", 0, help="of a learned code per sequence, to train on several; the authors' is 256"
)

NETWORKS = {
    "small": {"layers": 3, "width": 48, "octaves": 6, "direction_octaves": 2, "samples": 16, "fine_samples": 16},
    "paper": {"samples": 64, "fine_samples": 128},
    "co3d": {"samples": 64, "fine_samples": 64, "density_noise": 1.0},
}
RECIPES = {  # rays in a batch, epochs, steps in an epoch, rate, the mask's weight
    "small": (512, 6, 250, 1e-2, 0.1),
    "paper": (4096, 600, 1000, 5e-4, 0.0),
    "co3d": (1024, 400, 1000, 5e-4, 1.0),
}
batch_size, epochs, steps_per_epoch, lr, mask_weight = RECIPES[size]
epochs = nnet.option("epochs", epochs, help=f"of {steps_per_epoch} steps")
SCHEDULES = {
    "small": nnet.WarmupCosine(warmup_epochs=0.2),
    "paper": nnet.WarmupExponential(warmup_epochs=epochs / 30, warmup_factor=0.1, decay=0.1 ** (2 / max(epochs, 1))),
    "co3d": nnet.WarmupSteps(milestones=[epochs / 2, 3 * epochs / 4]),
}
max_side = 200 if size == "small" else 1600
eval_steps = 1  # during training, 8 of the validation views

scene = nnet.datasets.Scene(
    data,
    batch_size=nnet.option("batch_size", batch_size, help="rays, a multiple of 128"),
    downscale=nnet.option("downscale", 0.0, help=f"divides each side of the images; 0 brings them within {max_side}"),
    max_side=max_side,
    crop=nnet.option(
        "crop", 800 * (size == "co3d"), help="cut each view to its mask, and fit it into a square of this side"
    ),
    subset=nnet.option("subset", None, help="of CO3D; by default the first many-view one"),
    sequence=nnet.option("sequence", None, help="of CO3D"),
)
training_dataset, evaluation_dataset, test_dataset = scene.training, scene.validation, scene.test

model = nnet.models.ViewSynthesis(
    nnet.networks.NeRF(**NETWORKS[size], code_width=code_width),
    mask_weight=nnet.option("mask_weight", mask_weight, help="of the cross-entropy of an object's mask"),
    optimizer=nnet.AdamW(lr=nnet.option("lr", lr)),
    schedule=SCHEDULES[size],
)
