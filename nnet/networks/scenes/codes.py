"""A learned latent code per sequence: an auto-decoder."""

import torch
from torch import Tensor, nn

from nnet.geometry.spaces import Space
from nnet.networks.scenes.base import SceneNetwork


class NetworkWithCodes(SceneNetwork):
    def _add_codes(self, width: int, weight: float) -> None:
        """With a width of 0 there are none, and the network learns one sequence."""
        self.codes = nn.Parameter(torch.randn(1, width)) if width else None
        self.code_weight = float(weight)
        self.serves_sequences = bool(width)

    def set_up(self, space: Space, sequences: int) -> None:
        super().set_up(space, sequences)
        if self.codes is not None:
            drawn = torch.randn(sequences, self.codes.shape[1], generator=torch.Generator().manual_seed(0))
            self.codes = nn.Parameter(drawn.to(self.codes))

    def is_set_up(self, sequences: int) -> bool:
        return sequences == (1 if self.codes is None else len(self.codes))

    def penalties(self) -> dict[str, Tensor]:
        return {} if self.codes is None else {"codes": self.code_weight * self.codes.square().mean()}
