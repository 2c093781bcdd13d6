"""A surface from masked photographs with IDR: a signed distance, rendered by sphere tracing."""

import nnet

data = nnet.option("data", None, help="a folder of posed photographs with masks; by default a small generated scene")
size = nnet.option("size", "small", help="small suits a CPU; paper takes a day on a GPU", choices=("small", "paper"))
code_width = nnet.option("code_width", 0, help="width of a learned code per sequence, to train on several; 0 is none")

FIELDS = {
    "small": {"layers": 3, "width": 64, "skip": 0, "octaves": 5, "geometry_features": 16}
    | {"colour_layers": 2, "colour_width": 64, "direction_octaves": 1},
    "paper": {},
}
TRACERS = {
    "small": {"steps": 6, "tolerance": 1e-3, "back_offs": 1, "samples": 24, "secant_steps": 4, "eikonal_weight": 0.01},
    "paper": {},
}
# The paper's weight of the mask is 100, divided by the tracer's sharpness of 50.
RECIPES = {
    "small": {"rays": 512, "epochs": 8, "steps_per_epoch": 250, "lr": 3e-3, "mask_weight": 0.02},
    "paper": {"rays": 1024, "epochs": 400, "steps_per_epoch": 1000, "lr": 5e-4, "mask_weight": 2.0},
}
recipe = RECIPES[size]

steps_per_epoch = recipe["steps_per_epoch"]
epochs = nnet.option("epochs", recipe["epochs"], help=f"number of epochs, each of {steps_per_epoch} steps")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
eval_steps = 1  # validation during training renders 8 views
eval_period_epoch = 2 if size == "small" else 1

max_side = 200 if size == "small" else 1600
crop = 800 if size == "paper" and data else 0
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
    group_rays=code_width > 0,
)
training_dataset, evaluation_dataset, test_dataset = scene.training, scene.validation, scene.test

model = nnet.models.ViewSynthesis(
    nnet.networks.ImplicitScene(
        nnet.networks.IDRField(**FIELDS[size]), nnet.networks.SphereTracer(**TRACERS[size]), code_width=code_width
    ),
    mask_weight=nnet.option("mask_weight", recipe["mask_weight"], help="weight of the mask's cross-entropy"),
    lpips=nnet.option("lpips", False, help="also score LPIPS, which downloads VGG-16"),
    optimizer=nnet.AdamW(lr=lr),
    schedule=nnet.WarmupCosine(warmup_epochs=0.2)
    if size == "small"
    else nnet.WarmupSteps(milestones=[epochs / 2, 3 * epochs / 4]),
    clip_norm=1 if size == "small" else None,
)
