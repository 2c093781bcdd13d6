"""A plain classifier: any module with an ordinary loss, on generated points of two interleaved spirals."""

import torch

import nnet

batch_size = nnet.option("batch_size", 64, help="points per step, over all processes")
epochs = nnet.option("epochs", 20, help="number of passes over the training set")
lr = nnet.option("lr", 1e-2, help="learning rate")


def spirals(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    radii = 0.2 + torch.rand(count, generator=generator)
    angles = 6 * radii + torch.pi * labels + 0.3 * torch.randn(count, generator=generator)
    dataset = torch.utils.data.TensorDataset(radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), labels)
    dataset.generated = True  # so that the log says so
    return dataset


def accuracy(logits, labels):
    return (logits.argmax(dim=1) == labels).float().mean()


training_dataset = spirals(1024, seed=0)
evaluation_dataset = spirals(256, seed=1)
test_dataset = spirals(256, seed=2)

module = torch.nn.Sequential(
    torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
)
model = nnet.models.Supervised(module, torch.nn.CrossEntropyLoss(), {"accuracy": accuracy}, optimizer=nnet.AdamW(lr=lr))
model.main_metric = "accuracy"  # chooses best.ckpt
model.higher_is_better = True
