"""Files to samples: one module per file format or public data set."""

from typing import TYPE_CHECKING

from nnet.lazy import lazy_exports

if TYPE_CHECKING:
    from nnet.datasets.atoms.calculations import Calculations
    from nnet.datasets.atoms.md17 import MD17
    from nnet.datasets.atoms.oc20.dataset import OC20
    from nnet.datasets.atoms.oc20.options import OC20Options
    from nnet.datasets.atoms.qm9 import QM9
    from nnet.datasets.atoms.structures import Structures
    from nnet.datasets.proteins.files import read_protein
    from nnet.datasets.proteins.sets import Proteins
    from nnet.datasets.scenes.category import Category
    from nnet.datasets.scenes.scene import Scene
else:
    __getattr__, __dir__ = lazy_exports(__name__, __file__)

__all__ = [
    "MD17",
    "OC20",
    "QM9",
    "Calculations",
    "Category",
    "OC20Options",
    "Proteins",
    "Scene",
    "Structures",
    "read_protein",
]
