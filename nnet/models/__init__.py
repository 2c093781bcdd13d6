"""Tasks: a network with its losses, metrics and predictions."""

from nnet.lazy import lazy_exports

_HOMES = {
    "DeNS": "atoms.denoising",
    "ForceField": "atoms.force_field",
    "NoisyNodes": "atoms.noisy_nodes",
    "Property": "atoms.property",
    "MultiviewContrast": "proteins.multiview",
    "ProteinClassifier": "proteins.classifier",
    "SelfPrediction": "proteins.self_prediction",
    "ViewSynthesis": "scenes.view_synthesis",
    "RelaxedEnergy": "atoms.relaxed_energy",
    "RelaxedPositions": "atoms.relaxed_positions",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
