"""A potential with your own loss: torch's Huber loss on every label, and a term on the forces' directions."""

import torch

import nnet

data = nnet.option("data", None, help="a file, folder or glob of calculations")
epochs = nnet.option("epochs", 20, help="number of passes over the training set")
batch_size = nnet.option("batch_size", 8, help="frames per step")
lr = nnet.option("lr", 1e-2, help="peak learning rate")

calculations = nnet.datasets.Calculations(data, batch_size=batch_size)
training_dataset, evaluation_dataset = calculations.training, calculations.validation


def direction(predicted, batch):
    """Return a sum over the structures of the batch: nnet divides it by their number."""
    misalignment = 1 - torch.cosine_similarity(predicted.forces, batch.forces, dim=1)  # [atoms]
    return (batch.graph.sum_per_structure(misalignment * batch.has_forces) / batch.graph.sizes()).sum()


model = nnet.models.ForceField(
    nnet.networks.GauntNet(blocks=2, channels=32, edge_channels=64, product_channels=32),
    loss=torch.nn.HuberLoss(delta=0.1),
    extra_losses={"direction": direction},
    per_atom=True,
    energy_weight=100,
    force_weight=100,
    optimizer=nnet.Muon(lr=lr),
    schedule=nnet.WarmupCosine(),
)
model.main_metric = "loss"
