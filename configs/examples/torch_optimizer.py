"""torch's AdamW in two groups, with OneCycleLR: a potential on the generated sample, or on data=PATH."""

import torch

import nnet

data = nnet.option("data", "sample", help="sample (generated), or a file, folder or glob of structures")
batch_size = nnet.option("batch_size", 8, help="structures per step, over all processes")
epochs = nnet.option("epochs", 4, help="number of passes over the training set")
lr = nnet.option("lr", 1e-2, help="peak learning rate")


def adamw(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [
        {"name": "matrices", "params": matrices, "weight_decay": 0.01},
        {"name": "vectors", "params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, amsgrad=True)


def one_cycle(optimizer, total_steps):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=lr, total_steps=total_steps)


training_dataset = nnet.datasets.OC20(data, "train")
evaluation_dataset = nnet.datasets.OC20(data, "val")

network = nnet.networks.GauntNet(blocks=2, max_degree=1, channels=16, edge_channels=16, product_channels=16)
model = nnet.models.ForceField(network, optimizer=adamw, schedule=one_cycle, clip_norm=100)
