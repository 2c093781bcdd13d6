"""Plain torch modules, one folder per architecture."""

from nnet.lazy import lazy_exports

_HOMES = {
    "Equiformer": "atoms.equiformer.network",
    "EquiformerV2": "atoms.equiformer_v2.network",
    "EquiformerV3": "atoms.equiformer_v3.network",
    "GauntNet": "atoms.gaunt.network",
    "GearNet": "proteins.gearnet.network",
    "GearNetIEConv": "proteins.gearnet.network",
    "NeRF": "scenes.nerf",
    "RadianceGrid": "scenes.grid",
    "SchNet": "atoms.schnet.network",
    "CGCNN": "atoms.cgcnn.network",
    "DOGSS": "atoms.dogss.network",
    "AtomisticNetwork": "atoms.base",
    "AtomOutputs": "atoms.base",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
