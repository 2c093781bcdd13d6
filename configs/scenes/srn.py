"""New views of a masked object with a scene representation network: an LSTM marches each ray to the surface."""

import nnet

data = nnet.option("data", None, help="a folder of posed photographs with masks; by default a small generated scene")
size = nnet.option("size", "small", help="small suits a CPU; paper takes a day on a GPU", choices=("small", "paper"))
code_width = nnet.option(
    "code_width", 0, help="width of a code per sequence, from which a hypernetwork makes the field; the authors use 256"
)

FIELDS = {"small": {"layers": 2, "width": 64, "direction_octaves": 1}, "paper": {}}
RECIPES = {
    "small": {"steps": 6, "rays": 1024, "epochs": 12, "steps_per_epoch": 250, "lr": 5e-3, "hypernetwork": 64},
    "paper": {"steps": 10, "rays": 2048, "epochs": 400, "steps_per_epoch": 1000, "lr": 5e-5, "hypernetwork": 256},
}
recipe = RECIPES[size]

steps_per_epoch = recipe["steps_per_epoch"]
epochs = nnet.option("epochs", recipe["epochs"], help=f"number of epochs, each of {steps_per_epoch} steps")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
eval_steps = 1  # validation during training renders 8 views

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

# The authors weigh the colour by 200. It counts once here, so the other weights are theirs divided by 200.
model = nnet.models.ViewSynthesis(
    nnet.networks.ImplicitScene(
        nnet.networks.SRNField(**FIELDS[size], hypernetwork_width=recipe["hypernetwork"] if code_width else 0),
        nnet.networks.LSTMMarcher(steps=recipe["steps"], negative_depth_weight=50),
        code_width=code_width,
        code_weight=5e-6,
    ),
    mask_weight=nnet.option("mask_weight", 0.005, help="weight of the mask's cross-entropy"),
    lpips=nnet.option("lpips", False, help="also score LPIPS, which downloads VGG-16"),
    optimizer=nnet.AdamW(lr=lr),
    schedule=nnet.WarmupCosine(warmup_epochs=0.4)
    if size == "small"
    else nnet.WarmupSteps(milestones=[epochs / 2, 3 * epochs / 4]),
    clip_norm=0.05,
)
