"""Plain torch modules, one folder per architecture."""

from typing import TYPE_CHECKING

from nnet.lazy import lazy_exports

if TYPE_CHECKING:
    from nnet.geometry.graph import AtomGraph
    from nnet.networks.atoms.base import AtomisticNetwork, AtomOutputs
    from nnet.networks.atoms.cgcnn.network import CGCNN
    from nnet.networks.atoms.dogss.network import DOGSS
    from nnet.networks.atoms.equiformer.network import Equiformer
    from nnet.networks.atoms.equiformer_v2.network import EquiformerV2
    from nnet.networks.atoms.equiformer_v3.network import EquiformerV3
    from nnet.networks.atoms.gaunt.v1 import GauntNet
    from nnet.networks.atoms.gaunt.v2 import GauntNetV2
    from nnet.networks.atoms.pyg.network import PyGAdapter
    from nnet.networks.atoms.schnet.network import SchNet
    from nnet.networks.proteins.esm_gearnet import ESMGearNet
    from nnet.networks.proteins.gearnet.network import GearNet, GearNetIEConv
    from nnet.networks.scenes.field import Field, Query
    from nnet.networks.scenes.grid import RadianceGrid
    from nnet.networks.scenes.idr import IDRField
    from nnet.networks.scenes.image_features import ImageFeatures
    from nnet.networks.scenes.implicit import ImplicitScene
    from nnet.networks.scenes.nerf import NeRF
    from nnet.networks.scenes.nerf_field import NeRFField
    from nnet.networks.scenes.nerformer import NeRFormerField
    from nnet.networks.scenes.sphere_tracing import SphereTracer
    from nnet.networks.scenes.srn import LSTMMarcher, SRNField
    from nnet.networks.scenes.volume import VolumeRenderer
else:
    __getattr__, __dir__ = lazy_exports(__name__, __file__)

__all__ = [
    "CGCNN",
    "DOGSS",
    "AtomGraph",
    "AtomOutputs",
    "AtomisticNetwork",
    "ESMGearNet",
    "Equiformer",
    "EquiformerV2",
    "EquiformerV3",
    "Field",
    "GauntNet",
    "GauntNetV2",
    "GearNet",
    "GearNetIEConv",
    "IDRField",
    "ImageFeatures",
    "ImplicitScene",
    "LSTMMarcher",
    "NeRF",
    "NeRFField",
    "NeRFormerField",
    "PyGAdapter",
    "Query",
    "RadianceGrid",
    "SRNField",
    "SchNet",
    "SphereTracer",
    "VolumeRenderer",
]
