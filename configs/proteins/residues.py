"""A label for each residue, such as a binding site: PDB or mmCIF files with a labels.csv."""

import nnet

data = nnet.option("data", None, help="a folder of structures, with a labels.csv by protein or by residue")
pretrained = nnet.option("pretrained", None, help="a run folder or checkpoint to take the encoder from")
default_size = "paper" if str(pretrained).endswith(".pth") else "small"  # the authors' checkpoints end in .pth
size = nnet.option("size", default_size, help="size of the network, with its recipe", choices=("small", "paper"))
encoder = nnet.option(
    "encoder", "gearnet", help="esm_gearnet adds a language model", choices=("gearnet", "esm_gearnet")
)
ESM = {"small": "facebook/esm2_t6_8M_UR50D", "paper": "facebook/esm2_t33_650M_UR50D"}
esm = nnet.option("esm", None, help=f"the ESM-2 of esm_gearnet, by name or as a folder; by default {ESM[size]}")
with_esm = encoder == "esm_gearnet"
if (esm and not with_esm) or (pretrained and with_esm):
    raise nnet.UserError("esm= needs encoder=esm_gearnet, and pretrained= brings its own encoder. Leave one out.")

NETWORKS = {
    "small": {"blocks": 3, "channels": 32, "edge_messages": True, "readout": "mean"},
    "paper": {"blocks": 6, "channels": 512, "edge_messages": True, "readout": "sum"},
}
RECIPES = {
    "small": {"batch_size": 16, "epochs": 10, "lr": 6e-3},
    "paper": {"batch_size": 8, "epochs": 50, "lr": 3e-4},
}
recipe = RECIPES[size]

batch_size = nnet.option(
    "batch_size", recipe["batch_size"], help="proteins per step, over all processes; 2 or more each"
)
epochs = nnet.option("epochs", recipe["epochs"], help="number of passes over the training set")
lr = nnet.option("lr", recipe["lr"], help="peak learning rate")
lr_ratio = 0.1 if (pretrained or with_esm) and size == "paper" else 0.0 if with_esm else 1.0
lr_ratio = nnet.option(
    "lr_ratio", lr_ratio, help="learning rate of the encoder, or of ESM alone, as a multiple of lr; 0 freezes it"
)
encoder_ratio = 1.0 if with_esm else lr_ratio

proteins = nnet.datasets.Proteins(
    data,
    kind="residues",
    column=nnet.option("column", None, help="the column of labels.csv to learn, if it is not label or labels"),
    unlisted=nnet.option("unlisted", None, help="the label of residues without a row, in a table by residue"),
    group_similar=nnet.option(
        "group_similar", True, help="keep similar sequences on one side of a split that is drawn"
    ),
    batch_size=batch_size,
    training_share=nnet.option("training_share", 1.0, help="fraction of the training set to train on"),
    split_seed=nnet.option("split_seed", 0, help="seed of training_share=, and of the split if labels.csv has none"),
)
training_dataset, evaluation_dataset, test_dataset = proteins.training, proteins.validation, proteins.test


def task(network):
    return nnet.models.ResidueClassifier(
        network,
        proteins,
        head_widths=[network.width],
        embedding_norm=True,
        dropout=0.1,
        noise=0.05,
        masking=0.3 if encoder_ratio else 0.0,  # a frozen encoder cannot adapt to masked residue types
        lr_ratio=encoder_ratio,
        optimizer=nnet.Muon(lr=lr, weight_decay=0.05),
        schedule=nnet.WarmupCosine(warmup_epochs=epochs / 20),
    )


if pretrained:
    model = nnet.fine_tuning(pretrained, lambda trained: task(trained.network))
elif with_esm:
    model = task(nnet.networks.ESMGearNet(esm or ESM[size], lr_ratio=lr_ratio, esm_dropout=0.2, **NETWORKS[size]))
else:
    model = task(nnet.networks.GearNet(**NETWORKS[size]))
