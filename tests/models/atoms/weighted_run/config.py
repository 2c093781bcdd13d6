"""A tiny run on generated frames with weights. The first release ignored them, and stopped here after 2 of 6 steps."""

import nnet

training_dataset = nnet.datasets.Structures("weighted.xyz", batch_size=2)
evaluation_dataset = nnet.datasets.Structures("weighted.xyz")
epochs = 2
step_log_period = 1

network = nnet.networks.SchNet(channels=4, filters=4, blocks=1, basis_size=4, cutoff=4.0)
model = nnet.models.ForceField(network, stress_weight=10, optimizer=nnet.AdamW(lr=0.01))
