"""Plain torch modules, one folder per architecture."""

from nnet.lazy import lazy_exports

_HOMES = {"Equiformer": "equiformer.network", "AtomisticNetwork": "atomistic", "AtomOutputs": "atomistic"}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
