"""New views of a scene from posed photographs, with voxel grids: a good render in minutes."""

import nnet

data = nnet.option("data", None, help="a folder of posed photographs; by default a small generated scene")
size = nnet.option("size", "small", "small suits a CPU, large a GPU", ("small", "large"))

NETWORKS = {
    "small": {"voxels": 128**3, "density_components": 8, "colour_components": 16, "width": 32},
    "large": {"voxels": 300**3, "density_components": 16, "colour_components": 48, "width": 128},
}
RECIPES = {  # rays in a batch, epochs of 250 steps, an image's longest side
    "small": (4096, 4 if data else 2, 400),
    "large": (8192, 60, 1600),
}
batch_size, epochs, max_side = RECIPES[size]
epochs = nnet.option("epochs", epochs, help="of 250 steps")
steps_per_epoch = 250
eval_steps = 1  # during training, 8 of the validation views
ema_tau = 0.98

scene = nnet.datasets.Scene(
    data,
    batch_size=nnet.option("batch_size", batch_size, help="rays, a multiple of 128"),
    downscale=nnet.option("downscale", 0.0, help=f"divides each side of the images; 0 brings them within {max_side}"),
    max_side=max_side,
    crop=nnet.option("crop", 0, help="cut each view to its mask, and fit it into a square of this side"),
    subset=nnet.option("subset", None, help="of CO3D; by default the first many-view one"),
    sequence=nnet.option("sequence", None, help="of CO3D"),
)
training_dataset, evaluation_dataset, test_dataset = scene.training, scene.validation, scene.test

model = nnet.models.ViewSynthesis(
    nnet.networks.RadianceGrid(
        **NETWORKS[size], smoothing=nnet.option("smoothing", 0.01, help="raise it for few views")
    ),
    random_background=True,
    optimizer=nnet.AdamW(lr=nnet.option("lr", 0.03), betas=(0.9, 0.99), eps=1e-12),
    schedule=nnet.WarmupCosine(final_factor=0.05),
)
