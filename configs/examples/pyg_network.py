"""A torch-geometric network: its SchNet learns the energies and forces of the generated sample, or of data=PATH."""

from torch_geometric.nn.models import SchNet

import nnet

data = nnet.option("data", "sample", help="sample (generated), or a file, folder or glob of calculations")
batch_size = nnet.option("batch_size", 8, help="structures per step, over all processes")
epochs = nnet.option("epochs", 20, help="number of passes over the training set")
lr = nnet.option("lr", 2e-3, help="peak learning rate")
width = nnet.option("width", 64, help="features per atom")
cutoff = nnet.option("cutoff", 5.0, help="radius of an atom's neighbourhood, in Å")

if data == "sample":
    training_dataset = nnet.datasets.OC20(data, "train", batch_size=batch_size, shuffle=True)
    evaluation_dataset = nnet.datasets.OC20(data, "val", batch_size=batch_size)
else:
    calculations = nnet.datasets.Calculations(data, batch_size=batch_size)
    training_dataset, evaluation_dataset, test_dataset = (
        calculations.training,
        calculations.validation,
        calculations.test,
    )

# SchNet's default of 32 neighbours would cut into the shells of a solid, and make the energy jump.
schnet = SchNet(hidden_channels=width, num_filters=width, num_interactions=3, cutoff=cutoff, max_num_neighbors=1000)
model = nnet.models.ForceField(
    nnet.networks.PyGAdapter(schnet),
    force_weight=10,
    optimizer=nnet.AdamW(lr=lr),
    schedule=nnet.WarmupCosine(warmup_epochs=epochs / 20),
)
