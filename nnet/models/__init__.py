"""Tasks: a network with its losses, metrics and predictions."""

from nnet.lazy import lazy_exports

_HOMES = {
    "DeNS": "denoising",
    "ForceField": "force_field",
    "NoisyNodes": "noisy_nodes",
    "Property": "property",
    "MultiviewContrast": "proteins.multiview",
    "ProteinClassifier": "proteins.classifier",
    "SelfPrediction": "proteins.self_prediction",
    "ViewSynthesis": "scenes.view_synthesis",
    "RelaxedEnergy": "relaxed_energy",
    "RelaxedPositions": "relaxed_positions",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
