"""Your own model: a pair potential that learns the energies of the generated sample, or of data=PATH."""

import torch
from torch_geometric.utils import to_dense_batch

import nnet

data = nnet.option("data", "sample", help="sample (generated), or a file, folder or glob of structures")
batch_size = nnet.option("batch_size", 16, help="structures per step, over all processes")
epochs = nnet.option("epochs", 20, help="number of passes over the training set")
lr = nnet.option("lr", 1e-2, help="peak learning rate")


class PairEnergy(nnet.Model):
    def __init__(self, width=32, **training):
        super().__init__(**training)
        self.elements = torch.nn.Embedding(119, width)
        self.radial = torch.nn.Sequential(torch.nn.Linear(1, width), torch.nn.SiLU(), torch.nn.Linear(width, width))

    def forward(self, batch):
        """Return one energy per structure. For brevity, periodic images are left out."""
        pos, real = to_dense_batch(batch.pos, batch.batch)  # [structures, atoms, 3], padded
        kinds = self.elements(to_dense_batch(batch.atomic_numbers, batch.batch)[0]) * real[..., None]
        distances = torch.cdist(pos, pos)[..., None]
        pairs = self.radial(distances) * torch.exp(-distances)
        return {"energy": torch.einsum("sic,sijc,sjc->s", kinds, pairs, kinds) / 100}

    def losses(self, batch):
        """Return sums: nnet divides them by the size of the whole batch, on however many processes."""
        return {"energy": (self(batch)["energy"] - batch.energy).abs().sum()}


training_dataset = nnet.datasets.OC20(data, "train", batch_size=batch_size, shuffle=True)
evaluation_dataset = nnet.datasets.OC20(data, "val", batch_size=batch_size)
model = PairEnergy(optimizer=nnet.AdamW(lr=lr), schedule=nnet.WarmupCosine())
