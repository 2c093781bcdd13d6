"""A potential that also learns further labels of your files: by default each atom's charge, and the dipole."""

import nnet

data = nnet.option("data", None, help="a file, folder or glob of calculations")
labels = nnet.option("labels", "charges,dipole", help="the keys and columns to learn besides energy and forces")
epochs = nnet.option("epochs", 20, help="number of passes over the training set")
batch_size = nnet.option("batch_size", 8, help="frames per step")
lr = nnet.option("lr", 1e-2, help="peak learning rate")

calculations = nnet.datasets.Calculations(data, batch_size=batch_size)
training_dataset, evaluation_dataset = calculations.training, calculations.validation

model = nnet.models.ForceField(
    nnet.networks.GauntNet(blocks=2, channels=32, edge_channels=64, product_channels=32),
    extra_targets=labels.split(","),  # nnet finds each one's shape and scale in the training set
    per_atom=True,
    energy_weight=10,
    force_weight=10,
    optimizer=nnet.Muon(lr=lr),
    schedule=nnet.WarmupCosine(),
)
model.main_metric = "loss"
