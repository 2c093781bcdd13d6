"""Files to samples: one module per file format or public data set."""

from nnet.lazy import lazy_exports

_HOMES = {
    "Structures": "atoms.structures",
    "Calculations": "atoms.calculations",
    "OC20": "atoms.oc20.dataset",
    "QM9": "atoms.qm9",
    "MD17": "atoms.md17",
    "Proteins": "proteins.sets",
    "Scene": "scenes.scene",
    "read_protein": "proteins.files",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
