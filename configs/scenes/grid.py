"""New views of a scene from posed photographs, with voxel grids: a good render in minutes."""

import nnet

data = nnet.option("data", None, help="a folder of posed photographs; by default a small generated scene")
size = nnet.option("size", "small", help="grid size; small suits a CPU, large a GPU", choices=("small", "large"))

NETWORKS = {
    "small": {"voxels": 128**3, "density_components": 8, "colour_components": 16, "width": 32},
    "large": {"voxels": 300**3, "density_components": 16, "colour_components": 48, "width": 128},
}
RECIPES = {
    "small": {"rays": 4096, "epochs": 4 if data else 2, "max_side": 400},
    "large": {"rays": 8192, "epochs": 60, "max_side": 1600},
}
recipe = RECIPES[size]

steps_per_epoch = 250
epochs = nnet.option("epochs", recipe["epochs"], help=f"number of epochs, each of {steps_per_epoch} steps")
lr = nnet.option("lr", 0.03, help="peak learning rate")
smoothing = nnet.option("smoothing", 0.01, help="weight of the grid's roughness in the loss; raise it for few views")
eval_steps = 1  # validation during training renders 8 views
ema_tau = 0.98

max_side = recipe["max_side"]
scene = nnet.datasets.Scene(
    data,
    batch_size=nnet.option("batch_size", recipe["rays"], help="rays per step, over all processes; a multiple of 128"),
    downscale=nnet.option("downscale", 0.0, help=f"divide image sides by this; 0 fits them within {max_side} pixels"),
    max_side=max_side,
    crop=nnet.option("crop", 0, help="crop each view to its mask, in a square of this many pixels; 0 is no crop"),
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
    nnet.networks.RadianceGrid(**NETWORKS[size], smoothing=smoothing),
    random_background=True,
    lpips=nnet.option("lpips", False, help="also score LPIPS, which downloads VGG-16"),
    optimizer=nnet.AdamW(lr=lr, betas=(0.9, 0.99), eps=1e-12),
    schedule=nnet.WarmupCosine(final_factor=0.05),
)
