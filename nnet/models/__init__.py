"""Tasks: a network with its losses, metrics and predictions."""

from typing import TYPE_CHECKING

from nnet.lazy import lazy_exports

if TYPE_CHECKING:
    from nnet.models.atoms.denoising import DeNS, NoisyNodes
    from nnet.models.atoms.force_field import ForceField
    from nnet.models.atoms.property import Property
    from nnet.models.atoms.relaxed_energy import RelaxedEnergy
    from nnet.models.atoms.relaxed_positions import RelaxedPositions
    from nnet.models.proteins.classifier import ProteinClassifier
    from nnet.models.proteins.multiview import MultiviewContrast
    from nnet.models.proteins.regressor import ProteinRegressor
    from nnet.models.proteins.residue_classifier import ResidueClassifier
    from nnet.models.proteins.self_prediction import SelfPrediction
    from nnet.models.scenes.few_view import FewViewSynthesis
    from nnet.models.scenes.view_synthesis import ViewSynthesis
    from nnet.models.supervised import Supervised
else:
    __getattr__, __dir__ = lazy_exports(__name__, __file__)

__all__ = [
    "DeNS",
    "FewViewSynthesis",
    "ForceField",
    "MultiviewContrast",
    "NoisyNodes",
    "Property",
    "ProteinClassifier",
    "ProteinRegressor",
    "RelaxedEnergy",
    "RelaxedPositions",
    "ResidueClassifier",
    "SelfPrediction",
    "Supervised",
    "ViewSynthesis",
]
