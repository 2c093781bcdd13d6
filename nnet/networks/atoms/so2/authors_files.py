"""What reading the authors' V2 and V3 checkpoints has in common."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nnet.errors import UserError, suggestion
from nnet.networks.atoms.so2.transformer import Transformer

log = logging.getLogger(__name__)

Renames = Sequence[tuple[str, str]]  # patterns and replacements, applied in turn to each of our names

SHARED_ARGUMENTS = {
    "num_layers": "blocks",
    "attn_hidden_channels": "attention_channels",
    "num_heads": "heads",
    "attn_alpha_channels": "logit_channels",
    "attn_value_channels": "value_channels",
    "ffn_hidden_channels": "feed_forward_channels",
    "edge_channels": "edge_channels",
    "max_radius": "cutoff",
    "max_neighbors": "max_neighbors",
    "drop_path_rate": "drop_path",
}
SHARED_RENAMES: Renames = (
    (r"^element_embedding", "sphere_embedding"),
    (r"^degree_embedding", "edge_degree_embedding.radial"),
    (r"radial\.(source|target)", r"\1_embedding"),
    (r"radial\.first", "rad_func.net.0"),
    (r"radial\.hidden\.0", "rad_func.net.1"),
    (r"radial\.hidden\.2", "rad_func.net.3"),
    (r"radial\.hidden\.3", "rad_func.net.4"),
    (r"radial\.last", "rad_func.net.6"),
    (r"attention_norm", "norm_1"),
    (r"feed_forward_norm", "norm_2"),
    (r"\.attention\.", ".ga."),
    (r"\.feed_forward\.", ".ffn."),
    (r"^(energy|force|stress)_head", r"\1_block"),
    (r"\.gain$", ".affine_weight"),
    (r"logit_norm", "alpha_norm"),
    (r"logit_weight", "alpha_dot"),
    (r"projection", "proj"),
    (r"order_0", "fc_m0"),
    (r"first\.(weight|bias)$", r"so3_linear_1.\1"),
    (r"last\.(weight|bias)$", r"so3_linear_2.\1"),
)


@dataclass(frozen=True)
class ArgumentTable:
    """How the authors' constructor arguments map to ours."""

    ours: Mapping[str, str]  # our name for each of theirs
    fixed: Mapping[str, Sequence[Any]]  # options that we have only at the published values
    handled: Collection[str]  # by the importer itself, or without effect

    def translate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        known = [*self.ours, *self.fixed, *self.handled]
        for name, value in arguments.items():
            if name in self.fixed and value not in self.fixed[name]:
                raise UserError(f"{name}={value!r} is not supported; only {name}={self.fixed[name][0]!r} is.")
            if name not in known:
                raise UserError(f"'{name}' is not one of the authors' arguments.{suggestion(name, known)}")
        return {self.ours[name]: value for name, value in arguments.items() if name in self.ours}


def merged_arguments(stored: Any, given: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the arguments stored in the file, overridden by those that the user gave."""
    if isinstance(stored, Mapping) and stored:
        return {**stored, **given}
    # These change the function but no weight's shape, so a wrong one would go unnoticed.
    assumed = [name for name in ("max_radius", "max_neighbors", "avg_num_nodes", "avg_degree") if name not in given]
    if assumed:
        log.warning("%s has no config, so %s are taken to be OC20's. Pass any that differ.", path, ", ".join(assumed))
    return dict(given)


def stored_references(content: Mapping[str, Any]) -> Any:
    """Return the energies per element that fairchem's trainer subtracted, or None."""
    return ((content.get("elementrefs") or {}).get("energy") or {}).get("element_references")


def checked_references(references: Any) -> Tensor:
    try:
        values = torch.as_tensor(references, dtype=torch.float64)
    except (TypeError, ValueError):
        values = torch.zeros(())
    if values.ndim != 1 or not values.isfinite().all():
        raise UserError("element_references must be a list of finite energies in eV, indexed by atomic number.")
    return values


def authors_name(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def stored_weights(content: Mapping[str, Any]) -> dict[str, Tensor]:
    weights = content.get("state_dict", content).items()
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): x for name, x in weights if isinstance(x, Tensor)}


def load_weights(network: nn.Module, content: Mapping[str, Any], renames: Renames, path: Path) -> None:
    """Load the averaged weights if the file has them. Its other tensors are constants, which we rebuild."""
    stored = stored_weights(content)
    cure = "Pass the constructor arguments it was trained with, under the authors' names."
    ours = {authors_name(name, renames): parameter for name, parameter in network.named_parameters()}
    for name, parameter in ours.items():
        if name not in stored or stored[name].numel() != parameter.numel():
            found = f"{stored[name].numel():,} values in '{name}'" if name in stored else f"no '{name}'"
            raise UserError(f"{path} has {found}, where the network has {parameter.numel():,}. {cure}")
    for name in stored:
        if name not in ours and name.endswith(("weight", "bias")) and "balance" not in name:
            raise UserError(f"{path} has '{name}', which has no place in the network. {cure}")
    if content.get("ema"):  # the averaged weights have no names, and are listed in the order of the parameters
        names = [name for name in stored if name in ours]
        averages = content["ema"].get("shadow_params", [])
        if [stored[name].shape for name in names] != [average.shape for average in averages]:
            raise UserError(f"{path}: its averaged weights do not line up with its parameters. Delete its 'ema' entry.")
        stored = dict(zip(names, averages, strict=True))
    for name, parameter in ours.items():
        parameter.detach().copy_(stored[name].reshape(parameter.shape))


def mean_and_std(content: Mapping[str, Any], name: str, path: Path) -> tuple[float, float]:
    stored = (content.get("normalizers") or {}).get(name)
    if stored is None:
        log.warning("%s has no normaliser '%s', so those predictions are raw network outputs.", path, name)
        return 0.0, 1.0
    return float(stored["mean"]), float(stored["rmsd"] if "rmsd" in stored else stored["std"])


def calibrate(network: Transformer, arguments: Mapping[str, Any]) -> None:
    network.calibrate(
        arguments.get("avg_degree") or float(network.mean_degree),
        arguments.get("avg_num_nodes") or float(network.mean_atoms),
    )
