"""A config-as-code trainer for models of 3D structure."""

from typing import TYPE_CHECKING

from nnet.lazy import lazy_exports

__version__ = "0.2.0"

if TYPE_CHECKING:
    from nnet import datasets, models, networks, testing
    from nnet.errors import UserError
    from nnet.experiments.fine_tuning import fine_tuning
    from nnet.experiments.loading import load
    from nnet.models.importing import import_checkpoint
    from nnet.models.model import Model
    from nnet.options import option
    from nnet.simulation.active_learning.settings import ActiveLearning
    from nnet.simulation.calculator import Calculator
    from nnet.simulation.relaxation.callback import RelaxationCheck
    from nnet.simulation.relaxation.relax import relax
    from nnet.simulation.torch_sim import TorchSimModel
    from nnet.training.callback import Callback
    from nnet.training.data.mixture import Mixture
    from nnet.training.optim.optimizers import SGD, SOAP, AdamW, Muon
    from nnet.training.optim.schedules import Plateau, WarmupCosine, WarmupExponential, WarmupLinear, WarmupSteps
else:
    __getattr__, __dir__ = lazy_exports(__name__, __file__)

__all__ = [
    "SGD",
    "SOAP",
    "ActiveLearning",
    "AdamW",
    "Calculator",
    "Callback",
    "Mixture",
    "Model",
    "Muon",
    "Plateau",
    "RelaxationCheck",
    "TorchSimModel",
    "UserError",
    "WarmupCosine",
    "WarmupExponential",
    "WarmupLinear",
    "WarmupSteps",
    "datasets",
    "fine_tuning",
    "import_checkpoint",
    "load",
    "models",
    "networks",
    "option",
    "relax",
    "testing",
]
