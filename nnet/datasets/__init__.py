"""Files to samples: one module per file format or public data set."""

from nnet.lazy import lazy_exports

_HOMES = {
    "Structures": "structures",
    "Calculations": "calculations",
    "OC20": "oc20",
    "QM9": "qm9",
    "MD17": "md17",
    "Proteins": "proteins.sets",
    "Scene": "scenes.scene",
    "read_protein": "proteins.files",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
