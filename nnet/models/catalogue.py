"""The classes that a checkpoint can name, so that it opens without its config."""

from importlib import import_module
from typing import Any

from nnet.blueprint import Blueprint

# A name on the left is written into checkpoints and never changes. The class may move.
CLASSES = {
    "force_field": "nnet.models.force_field:ForceField",
    "property": "nnet.models.property:Property",
    "relaxed_energy": "nnet.models.relaxed_energy:RelaxedEnergy",
    "relaxed_positions": "nnet.models.relaxed_positions:RelaxedPositions",
    "schnet": "nnet.networks.schnet.network:SchNet",
    "cgcnn": "nnet.networks.cgcnn.network:CGCNN",
    "dogss": "nnet.networks.dogss.network:DOGSS",
    "equiformer": "nnet.networks.equiformer.network:Equiformer",
    "equiformer_v2": "nnet.networks.equiformer_v2.network:EquiformerV2",
    "equiformer_v3": "nnet.networks.equiformer_v3.network:EquiformerV3",
}


def missing_class(blueprint: Blueprint) -> str | None:
    """Return the name of a class in the blueprint that only a config can supply, if there is one."""
    if not blueprint["built_in"] or blueprint["name"] not in CLASSES:
        return blueprint["name"]
    return next(filter(None, map(missing_class, blueprint["parts"].values())), None)


def build(blueprint: Blueprint) -> Any:
    module, name = CLASSES[blueprint["name"]].split(":")
    parts = {argument: build(part) for argument, part in blueprint["parts"].items()}
    return getattr(import_module(module), name)(**parts, **blueprint["arguments"], **blueprint["settings"])
