"""Plain torch modules, one folder per architecture."""

from nnet.lazy import lazy_exports

_HOMES = {
    "Equiformer": "equiformer.network",
    "EquiformerV2": "equiformer_v2.network",
    "EquiformerV3": "equiformer_v3.network",
    "GauntNet": "gaunt.network",
    "GearNet": "gearnet.network",
    "GearNetIEConv": "gearnet.network",
    "NeRF": "radiance.nerf",
    "RadianceGrid": "radiance.grid",
    "SchNet": "schnet.network",
    "CGCNN": "cgcnn.network",
    "DOGSS": "dogss.network",
    "AtomisticNetwork": "atomistic",
    "AtomOutputs": "atomistic",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
