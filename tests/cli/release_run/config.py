"""The first release ignored the batch size, optimiser, scheduler and callback here, and validated the stock loss."""

import torch

import nnet


class Squared(nnet.models.ForceField):
    def losses(self, batch):
        return {"forces": (self(batch).vectors - batch.forces).square().sum()}


class Release(nnet.Callback):
    def after_step(self, run):
        if run.step == 3:
            frozen.requires_grad_(True)


training_dataset = evaluation_dataset = test_dataset = nnet.datasets.Structures("slabs.extxyz")
batch_size = 1
epochs = 6
step_log_period = 1
callbacks = [Release()]
network = nnet.networks.GauntNet(blocks=1, max_degree=1, channels=2, edge_channels=2, product_channels=2)
frozen = max(network.parameters(), key=torch.numel).requires_grad_(False)
model = Squared(network, optimizer=nnet.AdamW(lr=0.01))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
