"""The classes that a checkpoint can name, so that it opens without its config, and each domain's writer."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from nnet.architecture import ArchitectureSpec, task_of
from nnet.errors import UserError
from nnet.inference.prediction import PredictionWriter
from nnet.models.model import Model
from nnet.training.checkpointing.checkpoints import Checkpoint, read_checkpoint, restore_weights
from nnet.training.checkpointing.run_folder import checkpoint_in

# A name on the left is written into checkpoints and never changes. The class may move.
CLASSES = {
    "force_field": "nnet.models.atoms.force_field:ForceField",
    "property": "nnet.models.atoms.property:Property",
    "relaxed_energy": "nnet.models.atoms.relaxed_energy:RelaxedEnergy",
    "relaxed_positions": "nnet.models.atoms.relaxed_positions:RelaxedPositions",
    "protein_model": "nnet.models.proteins.base:ProteinModel",
    "protein_classifier": "nnet.models.proteins.classifier:ProteinClassifier",
    "protein_regressor": "nnet.models.proteins.regressor:ProteinRegressor",
    "residue_classifier": "nnet.models.proteins.residue_classifier:ResidueClassifier",
    "esm_gearnet": "nnet.networks.proteins.esm_gearnet:ESMGearNet",
    "multiview_contrast": "nnet.models.proteins.multiview:MultiviewContrast",
    "self_prediction": "nnet.models.proteins.self_prediction:SelfPrediction",
    "view_synthesis": "nnet.models.scenes.view_synthesis:ViewSynthesis",
    "few_view_synthesis": "nnet.models.scenes.few_view:FewViewSynthesis",
    "implicit_scene": "nnet.networks.scenes.implicit:ImplicitScene",
    "nerf_field": "nnet.networks.scenes.nerf_field:NeRFField",
    "nerformer_field": "nnet.networks.scenes.nerformer:NeRFormerField",
    "idr_field": "nnet.networks.scenes.idr:IDRField",
    "srn_field": "nnet.networks.scenes.srn:SRNField",
    "volume_renderer": "nnet.networks.scenes.volume:VolumeRenderer",
    "sphere_tracer": "nnet.networks.scenes.sphere_tracing:SphereTracer",
    "lstm_marcher": "nnet.networks.scenes.srn:LSTMMarcher",
    "image_features": "nnet.networks.scenes.image_features:ImageFeatures",
    "nerf": "nnet.networks.scenes.nerf:NeRF",
    "radiance_grid": "nnet.networks.scenes.grid:RadianceGrid",
    "gearnet": "nnet.networks.proteins.gearnet.network:GearNet",
    "gearnet_ieconv": "nnet.networks.proteins.gearnet.network:GearNetIEConv",
    "gaunt": "nnet.networks.atoms.gaunt.v1:GauntNet",
    "gaunt_v2": "nnet.networks.atoms.gaunt.v2:GauntNetV2",
    "schnet": "nnet.networks.atoms.schnet.network:SchNet",
    "cgcnn": "nnet.networks.atoms.cgcnn.network:CGCNN",
    "dogss": "nnet.networks.atoms.dogss.network:DOGSS",
    "equiformer": "nnet.networks.atoms.equiformer.network:Equiformer",
    "equiformer_v2": "nnet.networks.atoms.equiformer_v2.network:EquiformerV2",
    "equiformer_v3": "nnet.networks.atoms.equiformer_v3.network:EquiformerV3",
}
WRITERS = {
    "atoms": "nnet.models.atoms.writer:AtomWriter",
    "proteins": "nnet.models.proteins.writer:ProteinWriter",
    "scenes": "nnet.models.scenes.writer:SceneWriter",
}


def writer_class(model: Model) -> type[PredictionWriter[Any]]:
    return resolve_name(WRITERS[model._domain]) if model._domain else PredictionWriter


def restored(checkpoint: Checkpoint, path: Path, model: Model | None = None) -> Model:
    """Give a model, by default the one that the checkpoint describes, its averaged weights, ready to predict."""
    spec = checkpoint["architecture"]
    weights = checkpoint["weights"] | (checkpoint["ema"]["weights"] if checkpoint["ema"] else {})
    if model is None:
        model = _without_config(spec, path)
        if weights[next(model.named_parameters())[0]].dtype == torch.float64:
            model.double()
        if "predicts_as" in spec or "training_code" in spec:  # a user's loss may have weights of its own
            model.take_shapes(weights)
            parts = {name.partition(".")[0] for name in model.state_dict()}
            weights = {name: value for name, value in weights.items() if name.partition(".")[0] in parts}
    restore_weights(model, checkpoint | {"weights": weights, "ema": None}, path)
    return model.set_ema(None).eval()


def _without_config(spec: ArchitectureSpec, path: Path) -> Model:
    if not (own_class := missing_class(spec)):
        model: Model = build(spec)
        if not any(hasattr(model, name) for name in spec.get("own_modules", ())):  # none replaces a built-in part
            return model
        own_class = spec.get("class_name", spec["name"])
    copy = path.with_name("config.py")
    raise UserError(
        f"{path} holds a {own_class}, which is not one of nnet's classes, and a checkpoint holds no code. "
        f"Pass the config that defines it, as in config='{copy if copy.exists() else 'my_config.py'}'."
    )


def open_model(location: str | Path) -> Model:
    """Open a checkpoint of built-in classes, or a run folder's best one."""
    path = checkpoint_in(location)
    return restored(read_checkpoint(path), path)


def missing_class(spec: ArchitectureSpec) -> str | None:
    """Return the name of a class in the spec that only a config can supply, if there is one."""
    is_own = "predicts_as" not in spec and (not spec["built_in"] or "class_name" in spec)
    if is_own or task_of(spec) not in CLASSES:
        return spec.get("class_name", spec["name"])
    return next(filter(None, map(missing_class, spec["parts"].values())), None)


def build(spec: ArchitectureSpec) -> Any:
    parts = {argument: build(part) for argument, part in spec["parts"].items()}
    return resolve_name(CLASSES[task_of(spec)])(**parts, **spec["arguments"], **spec["settings"])
