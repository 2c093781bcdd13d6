"""A config-as-code trainer for models of 3D structure."""

from nnet.lazy import lazy_exports

__version__ = "0.1.0"

_HOMES = {
    "option": "options",
    "UserError": "errors",
    "Model": "models.model",
    "import_checkpoint": "models.importing",
    "load": "experiments.loading",
    "fine_tuning": "models.pretrained",
    "Calculator": "simulation.calculator",
    "relax": "simulation.relaxation.relax",
    "RelaxationCheck": "simulation.relaxation.callback",
    "Callback": "training.callback",
    "AdamW": "training.optim.optimizers",
    "Muon": "training.optim.optimizers",
    "SGD": "training.optim.optimizers",
    "WarmupCosine": "training.optim.schedules",
    "WarmupSteps": "training.optim.schedules",
    "WarmupExponential": "training.optim.schedules",
    "Plateau": "training.optim.schedules",
    "datasets": "datasets",
    "models": "models",
    "networks": "networks",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
