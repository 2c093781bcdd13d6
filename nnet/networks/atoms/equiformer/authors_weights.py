"""Rearranging the authors' flat weights into our per-type and per-path matrices."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from nnet.errors import UserError
from nnet.networks.atoms.equiformer.attention import Attention
from nnet.networks.atoms.equiformer.embedding import DegreeEmbedding, Table
from nnet.networks.atoms.equiformer.irreps import SCALAR, Path, degree
from nnet.networks.atoms.equiformer.layers import Linear, Norm
from nnet.networks.atoms.equiformer.messages import CoupledSum, RadialConvolution
from nnet.networks.atoms.equiformer.network import Block, Equiformer
from nnet.networks.atoms.equiformer.radial import RadialNetwork

# The authors used e3nn 0.4.4, whose coupling coefficients for these degrees have the opposite sign to today's.
_OPPOSITE_SIGN = ([1, 2, 2], [1, 3, 3], [1, 4, 4])


def _sign(path: Path) -> int:
    return -1 if sorted((degree(path.input), path.harmonic, degree(path.output))) in _OPPOSITE_SIGN else 1


class Translation:
    """`parameters` holds a value for each of the network's parameters, and `used` the authors' names that gave them."""

    def __init__(self, network: Equiformer, theirs: Mapping[str, Tensor]) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.used: set[str] = set()
        self._theirs = theirs
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in network.named_parameters()}

        self._table(network.element_embedding, "atom_embed.atom_type_lin")
        if network.tag_embedding is not None:
            self._table(network.tag_embedding, "tag_embed.atom_type_lin")
        for name, parameter in network.basis.named_parameters():
            self._copy("rbf.rbf.frequencies" if name == "frequencies" else f"rbf.{name}", parameter)
        self._degree_embedding(network.degree_embedding, "edge_deg_embed")
        for number, block in enumerate(network.blocks):
            assert isinstance(block, Block)
            self._block(block, f"blocks.{number}")
        self._norm(network.norm, "norm")
        self._linear(network.energy_head.first, "head.0")
        self._linear(network.energy_head.second, "head.2")
        if network.force_head is not None:
            self._attention(network.force_head, "auxiliary_head")

    def _take(self, name: str, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Cut one of their tensors into consecutive flat pieces."""
        if name not in self._theirs:
            raise UserError(f"it has no '{name}'")
        if self._theirs[name].numel() != sum(sizes):
            raise UserError(f"its '{name}' has {self._theirs[name].numel()} values, not {sum(sizes)}")
        self.used.add(name)
        return self._theirs[name].flatten().split(list(sizes))

    def _set(self, parameter: Tensor, value: Tensor) -> None:
        self.parameters[self._names[parameter]] = value.reshape(parameter.shape)

    def _copy(self, name: str, *parameters: Tensor) -> None:
        for parameter, value in zip(parameters, self._take(name, [p.numel() for p in parameters]), strict=True):
            self._set(parameter, value)

    def _table(self, table: Table, name: str) -> None:
        self._copy(f"{name}.tp.weight", table.weight)
        self._copy(f"{name}.bias.0", table.bias)

    def _linear(self, linear: Linear, name: str) -> None:
        self._copy(f"{name}.tp.weight", *linear.weights.values())
        if linear.bias is not None:
            self._copy(f"{name}.bias.0", linear.bias)

    def _norm(self, norm: Norm, name: str) -> None:
        self._copy(f"{name}.affine_weight", *norm.weights.values())
        self._copy(f"{name}.affine_bias", norm.bias)

    def _radial(self, radial: RadialNetwork, name: str) -> None:
        for layer, parameter in radial.hidden.named_parameters():
            self._copy(f"{name}.net.{layer}", parameter)
        self._copy(f"{name}.net.{len(radial.hidden)}.weight", radial.weight)
        self._copy(f"{name}.offset", radial.offset)

    def _path_blocks(self, name: str, paths: Sequence[Path], widths: Mapping[str, int]) -> dict[Path, Tensor]:
        """Cut the linear layer after a tensor product into one block per path. Theirs is ordered by output type."""
        paths = sorted((path for path in paths if path.output in widths), key=lambda path: path.output)
        pieces = self._take(f"{name}.tp.weight", [path.channels * widths[path.output] for path in paths])
        return {path: _sign(path) * piece.view(path.channels, -1) for path, piece in zip(paths, pieces, strict=True)}

    def _path_linear(self, module: DegreeEmbedding | CoupledSum, name: str) -> None:
        widths = {path.output: module.weights[path.name].shape[1] for path in module.paths}
        for path, block in self._path_blocks(name, module.paths, widths).items():
            self._set(module.weights[path.name], block)
        self._copy(f"{name}.bias.0", module.bias)

    def _degree_embedding(self, embedding: DegreeEmbedding, name: str) -> None:
        self._table(embedding.constant, f"{name}.exp")
        self._radial(embedding.radial, f"{name}.rad")
        self._path_linear(embedding, f"{name}.proj")

    def _block(self, block: Block, name: str) -> None:
        self._norm(block.attention_norm, f"{name}.norm_1")
        self._attention(block.attention, f"{name}.ga")
        self._norm(block.feed_forward_norm, f"{name}.norm_2")
        self._linear(block.feed_forward.first, f"{name}.ffn.fctp_1")
        self._linear(block.feed_forward.second, f"{name}.ffn.fctp_2")
        if not isinstance(block.shortcut, nn.Identity):
            self._linear(block.shortcut, f"{name}.ffn_shortcut")

    def _attention(self, attention: Attention, name: str) -> None:
        self._linear(attention.from_source, f"{name}.merge_src")
        self._linear(attention.from_target, f"{name}.merge_dst")
        self._linear(attention.projection, f"{name}.proj")
        inner = attention.over_edges
        self._copy(f"{name}.alpha_dot", inner.logit_weight)
        if inner.value is None:
            self._linear_messages(inner.convolution, len(inner.logit_weight), name)
            return
        self._nonlinear_messages(inner.convolution, inner.scalar_split, name)
        self._copy(f"{name}.sep_value.dtp.tp.weight", *inner.value.scales.values())
        self._path_linear(inner.value, f"{name}.sep_value.lin")

    def _nonlinear_messages(self, convolution: RadialConvolution, scalar_split: Sequence[int], name: str) -> None:
        """Join their layer for the logits with the scalar part of their layer for the message."""
        for_logits, for_message = scalar_split
        self._radial(convolution.radial, f"{name}.sep_act.dtp_rad")
        logits = self._path_blocks(f"{name}.sep_alpha", convolution.paths, {SCALAR: for_logits})
        widths = convolution.outputs | {SCALAR: for_message}
        for path, block in self._path_blocks(f"{name}.sep_act.lin", convolution.paths, widths).items():
            self._set(convolution.weights[path.name], torch.cat([logits[path], block], 1) if path in logits else block)
        (logit_bias,) = self._take(f"{name}.sep_alpha.bias.0", [for_logits])
        (message_bias,) = self._take(f"{name}.sep_act.lin.bias.0", [for_message])
        self._set(convolution.bias, torch.cat([logit_bias, message_bias]))

    def _linear_messages(self, convolution: RadialConvolution, heads: int, name: str) -> None:
        """Reorder their scalars, [head, logit or value, channel], so that all those for the logits come first."""

        def regroup(scalars: Tensor) -> Tensor:
            return scalars.unflatten(-1, (heads, 2, -1)).transpose(-3, -2)

        self._radial(convolution.radial, f"{name}.sep.dtp_rad")
        for path, block in self._path_blocks(f"{name}.sep.lin", convolution.paths, convolution.outputs).items():
            self._set(convolution.weights[path.name], regroup(block) if path.output == SCALAR else block)
        (bias,) = self._take(f"{name}.sep.lin.bias.0", [convolution.bias.numel()])
        self._set(convolution.bias, regroup(bias))
