"""Pretrained weights, by name from Hugging Face or from a folder."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from nnet.errors import UserError, first_line, optional_module

if TYPE_CHECKING:
    from torch import Tensor

WEIGHTS = "model.safetensors"


def pretrained_weights(source: str) -> dict[str, "Tensor"]:
    """Read a safetensors file, which runs no code. `source` is that file, its folder, or a name such as owner/model."""
    safetensors = optional_module("safetensors.torch", f"reading {source}", "safetensors")
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / WEIGHTS
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        path = _downloaded(source)
    try:
        return safetensors.load_file(path)
    except Exception as error:  # the library's own class, or an OSError
        raise UserError(
            f"{path} cannot be read as weights ({first_line(error)}). "
            f"Give a folder with {WEIGHTS}, or a name on Hugging Face."
        ) from None


def _downloaded(name: str) -> Path:
    hub = optional_module("huggingface_hub", f"downloading {name}", "huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, WEIGHTS))
    except Exception as error:  # its classes have changed between versions
        raise UserError(
            f"{name} is no folder, and cannot be had from Hugging Face ({first_line(error)}). Check the name. "
            f"Without a network, run --mode pass on a machine that has one, or give a folder with {WEIGHTS}."
        ) from None
