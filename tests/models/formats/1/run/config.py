"""A tiny run on generated data, kept to test that this format still opens."""

import nnet

training_dataset = nnet.datasets.Structures("slabs.extxyz", batch_size=2)
evaluation_dataset = nnet.datasets.Structures("slabs.extxyz")
epochs = nnet.option("epochs", 1)
ema_tau = 0.9
step_log_period = 1

model = nnet.models.ForceField(
    nnet.networks.Equiformer(
        blocks=1,
        features="8x0e+2x1e",
        head_features="2x0e+1x1e",
        heads=2,
        hidden_features="8x0e+2x1e",
        output_features="4x0e+2x1e",
        cutoff=4.0,
        basis_size=4,
        radial_widths=(4,),
        elements=(1, 8, 29, 78),
        force_head=True,
    ),
    forces="direct",
    optimizer=nnet.Muon(lr=0.02),
    schedule=nnet.WarmupCosine(),
)
