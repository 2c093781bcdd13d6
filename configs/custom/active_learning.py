"""A potential from one structure and any ASE calculator: a committee explores, and the teacher labels what is new."""

import nnet

NETWORKS = {
    "tiny": {
        "blocks": 2,
        "max_degree": 2,
        "channels": 32,
        "edge_channels": 32,
        "filter_channels": 16,
        "product_channels": 32,
    },
    "small": {"blocks": 2, "channels": 32, "edge_channels": 64, "filter_channels": 16, "product_channels": 32},
    "medium": {"blocks": 3, "channels": 64, "edge_channels": 128, "filter_channels": 32, "product_channels": 48},
}
# `steps` is the length for an epoch of 100 steps. It grows with the square root of the data.
RECIPES = {
    "tiny": {"lr": 1e-2, "weight_decay": 1e-2, "steps": 6_000},
    "small": {"lr": 1e-2, "weight_decay": 1e-2, "steps": 6_000},
    "medium": {"lr": 5e-3, "weight_decay": 3e-3, "steps": 20_000},
}
COMMITTEE_SHARE = 0.1  # of that length, for a member

size = nnet.option("size", "tiny", help="size of the network, with its recipe", choices=tuple(NETWORKS))
recipe = RECIPES[size]


def epochs_that_suit(steps_per_epoch, share=1.0):
    return max(round(share * recipe["steps"] * (steps_per_epoch / 100) ** 0.5 / steps_per_epoch), 1)


def epochs_of_a_member(steps_per_epoch):
    return epochs_that_suit(steps_per_epoch, COMMITTEE_SHARE)


loop = nnet.ActiveLearning(
    nnet.option("structures", None, help="a file, folder or glob of structures to start from"),
    nnet.option(
        "teacher", None, help="MODULE:NAME or FILE.py:NAME of an ASE calculator; without it, you run the frames"
    ),
    labels=nnet.option("labels", 300, help="the most frames to label; a resume may raise it"),
    temperatures=nnet.option("temperatures", "300,1000,2000", help="temperatures to explore at, in K"),
    pressures=nnet.option("pressures", None, help="pressures in GPa, or 'fixed' for a fixed cell; by default 0,fixed"),
    rounds=nnet.option("rounds", 4, help="rounds of exploration among which the labels are divided"),
    committee=nnet.option("committee", 3, help="models in a committee"),
    committee_epochs=nnet.option("committee_epochs", 0, help="passes of a member; 0 suits them to the data")
    or epochs_of_a_member,
    md_steps=nnet.option("md_steps", 500, help="steps of each trajectory"),
    tolerance=nnet.option(
        "tolerance", 0.01, help="the members' spread of a force, in eV/Å, above which a frame is new"
    ),
    min_atoms=nnet.option("min_atoms", 32, help="a smaller periodic structure is repeated to this many atoms"),
    teacher_processes=nnet.option("teacher_processes", 1, help="frames to label at once on this machine"),
    teacher_minutes=nnet.option(
        "teacher_minutes", 0.0, help="time limit for a frame; 0 is 20 times the slowest so far"
    ),
    teacher_python=nnet.option("teacher_python", None, help="the Python of the teacher's own environment"),
    teacher_slurm=nnet.option("teacher_slurm", None, help="label as SLURM jobs, as in 'partition=cpu time=2:00:00'"),
    batch_size=nnet.option("batch_size", 0, help="frames per step; 0 takes about 64 atoms"),
)
training_dataset = loop.training
evaluation_dataset = loop.held_out

data = nnet.option("data", None, help="earlier labels of the same teacher, to train on as well")
if data:
    training_dataset = nnet.Mixture([loop.training, nnet.datasets.Structures(data)])

model = nnet.models.ForceField(
    nnet.networks.GauntNetV2(
        **NETWORKS[size], cutoff=nnet.option("cutoff", 5.0, help="radius of an atom's neighbourhood, in Å")
    ),
    physical_limits=True,
    per_atom=True,
    energy_weight=10,
    force_weight=10,
    stress_weight=300,  # for the elastic constants
    clip_norm=100,
    optimizer=nnet.SOAP(
        lr=nnet.option("lr", recipe["lr"], help="peak learning rate"), weight_decay=recipe["weight_decay"]
    ),
    schedule=nnet.WarmupLinear(),
)
model.main_metric = "loss"  # of all labels together
ema_tau = 0.999

epochs = nnet.option("epochs", 0, help="passes of the final model; 0 suits them to the data") or epochs_that_suit
# The held-out frames are scored at the end alone. They are few, so one odd frame would choose half-trained weights.
eval_period_step = eval_period_epoch = 0
saving_period_step, saving_period_epoch = 500, 0
