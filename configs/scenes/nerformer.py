"""An unseen object from a few photographs with NeRFormer: attention across the views, and along each ray."""

import nnet

data = nnet.option("data", None, help="a CO3D category's folder, or co3d:NAME to download it; by default generated")
size = nnet.option("size", "small", help="small suits a CPU; paper takes days on a GPU", choices=("small", "paper"))
resnet = nnet.option(
    "resnet",
    "timm/resnet34.tv_in1k" if size == "paper" else None,
    help="a ResNet's name on Hugging Face, or its folder; without one, the features are the colours and the masks",
)
resnet_layers = nnet.option(
    "resnet_layers", 18 if "resnet18" in (resnet or "") else 34, help="its depth", choices=(18, 34)
)

FIELDS = {"small": {"width": 48, "octaves": 2, "direction_octaves": 1}, "paper": {}}
SAMPLING = {"small": {"samples": 16}, "paper": {"samples": 32, "fine_samples": 16}}
FEATURES = {
    "small": {"stages": 2 if resnet else 0, "channels": 8, "image_scale": 1},
    "paper": {"stages": 4, "channels": 16},
}
RECIPES = {
    "small": {"rays": 48, "targets": 2, "epochs": 6, "steps_per_epoch": 200, "lr": 5e-3, "mask_weight": 0.03},
    "paper": {"rays": 800, "targets": 1, "epochs": 3000, "steps_per_epoch": 1000, "lr": 5e-4, "mask_weight": 1.0},
}
recipe = RECIPES[size]

steps_per_epoch = recipe["steps_per_epoch"]
epochs = nnet.option("epochs", recipe["epochs"], help=f"number of epochs, each of {steps_per_epoch} steps")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
eval_steps = 2  # validation during training renders 20 views
eval_period_epoch = 3 if size == "small" else 1

crop = (800 if size == "paper" else 64) if data else 0
category = nnet.datasets.Category(
    data,
    batch_size=nnet.option("batch_size", recipe["targets"], help="target views per step, over all processes"),
    rays=nnet.option("rays", recipe["rays"], help="rays of each target"),
    max_sources=nnet.option(
        "max_sources", 5 if size == "small" else 9, help="a target in training has from 1 to this many source views"
    ),
    crop=nnet.option("crop", crop, help="crop each view to its mask, in a square of this many pixels; 0 is no crop"),
    downscale=nnet.option("downscale", 0.0, help="divide image sides by this; 0 fits them within 1600 pixels"),
    subset=nnet.option("subset", None, help="the CO3D subset to train on; by default fewview_dev"),
)
training_dataset, evaluation_dataset, test_dataset = category.training, category.validation, category.test

model = nnet.models.FewViewSynthesis(
    nnet.networks.ImplicitScene(
        nnet.networks.NeRFormerField(**FIELDS[size]),
        nnet.networks.VolumeRenderer(**SAMPLING[size], density_noise=1.0),
        nnet.networks.ImageFeatures(resnet, layers=resnet_layers, max_pool=False, pooling="none", **FEATURES[size]),
    ),
    mask_weight=nnet.option("mask_weight", recipe["mask_weight"], help="weight of the mask's cross-entropy"),
    lpips=nnet.option("lpips", False, help="also score LPIPS, which downloads VGG-16"),
    optimizer=nnet.SOAP(lr=lr) if size == "small" else nnet.AdamW(lr=lr),
    schedule=nnet.WarmupCosine(warmup_epochs=0.4) if size == "small" else nnet.WarmupSteps(milestones=[epochs / 3]),
    clip_norm=1,
)
