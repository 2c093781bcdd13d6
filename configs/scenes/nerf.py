"""New views of a scene with NeRF, as Implicitron trains it. The published size takes days; grid.py takes minutes."""

import nnet

data = nnet.option("data", None, help="a folder of posed photographs; by default a small generated scene")
default_size = "paper" if data else "small"
size = nnet.option(
    "size", default_size, help="size of the network, with its recipe", choices=("small", "paper", "co3d")
)
code_width = nnet.option(
    "code_width", 0, help="width of a learned code per sequence, to train on several; the authors use 256, 0 is none"
)

NETWORKS = {
    "small": {"layers": 3, "width": 48, "octaves": 6, "direction_octaves": 2, "samples": 16, "fine_samples": 16},
    "paper": {"samples": 64, "fine_samples": 128},
    "co3d": {"samples": 64, "fine_samples": 64, "density_noise": 1.0},
}
RECIPES = {
    "small": {"rays": 512, "epochs": 6, "steps_per_epoch": 250, "lr": 1e-2, "mask_weight": 0.1},
    "paper": {"rays": 4096, "epochs": 600, "steps_per_epoch": 1000, "lr": 5e-4, "mask_weight": 0.0},
    "co3d": {"rays": 1024, "epochs": 400, "steps_per_epoch": 1000, "lr": 5e-4, "mask_weight": 1.0},
}
recipe = RECIPES[size]

steps_per_epoch = recipe["steps_per_epoch"]
epochs = nnet.option("epochs", recipe["epochs"], help=f"number of epochs, each of {steps_per_epoch} steps")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
mask_weight = nnet.option("mask_weight", recipe["mask_weight"], help="weight of the mask's cross-entropy in the loss")
eval_steps = 1  # validation during training renders 8 views

SCHEDULES = {
    "small": nnet.WarmupCosine(warmup_epochs=0.2),
    "paper": nnet.WarmupExponential(warmup_epochs=epochs / 30, warmup_factor=0.1, decay=0.1 ** (2 / max(epochs, 1))),
    "co3d": nnet.WarmupSteps(milestones=[epochs / 2, 3 * epochs / 4]),
}

max_side = 200 if size == "small" else 1600
crop = 800 if size == "co3d" else 0
scene = nnet.datasets.Scene(
    data,
    batch_size=nnet.option("batch_size", recipe["rays"], help="rays per step, over all processes; a multiple of 128"),
    downscale=nnet.option("downscale", 0.0, help=f"divide image sides by this; 0 fits them within {max_side} pixels"),
    max_side=max_side,
    crop=nnet.option("crop", crop, help="crop each view to its mask, in a square of this many pixels; 0 is no crop"),
    subset=nnet.option("subset", None, help="the CO3D subset to train on; by default the first many-view one"),
    sequence=nnet.option("sequence", None, help="name of the one CO3D sequence to train on"),
    masks=nnet.option(
        "masks",
        None,
        help="what black means in mask files: ignore (the default outside CO3D), or not the object; none reads none",
        choices=("ignore", "object", "none"),
    ),
)
training_dataset, evaluation_dataset, test_dataset = scene.training, scene.validation, scene.test

model = nnet.models.ViewSynthesis(
    nnet.networks.NeRF(**NETWORKS[size], code_width=code_width),
    mask_weight=mask_weight,
    lpips=nnet.option("lpips", False, help="also score LPIPS, which downloads VGG-16"),
    optimizer=nnet.AdamW(lr=lr),
    schedule=SCHEDULES[size],
)
