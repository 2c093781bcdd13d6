"""The checkpoint file: tensors and plain data under stable names. See docs/reference/run-folder.md."""

import errno
import io
import logging
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from nnet import __version__
from nnet.architecture import differences
from nnet.errors import UserError
from nnet.files import atomic_write
from nnet.safe_load import read_weights_file
from nnet.training.collate import map_tensors
from nnet.training.optim.ema import EMA
from nnet.training.optim.modes import evaluation_weights
from nnet.training.protocol import TrainableModel

log = logging.getLogger(__name__)

FORMAT = 1

Checkpoint = dict[str, Any]


def checkpoint_of(model: TrainableModel) -> Checkpoint:
    """Describe the model alone. A run adds its position, its options and its training state."""
    with evaluation_weights(model._optimizer_modes):
        weights = dict(model.state_dict())
        if model._optimizer_modes:
            weights = map_tensors(torch.Tensor.clone, weights)
    return {
        "format": FORMAT,
        "nnet": __version__,
        "architecture": model.architecture_spec(),
        "weights": weights,
        "ema": model.ema.state_dict() if model.ema is not None and model.ema.updates else None,
        "step": 0,
        "epoch": 0,
        "options": {},
        "remembered": {},
        "training": None,
    }


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    content = io.BytesIO()  # writing to a file, torch would hide a full disk behind an error of its own
    torch.save(map_tensors(torch.Tensor.cpu, checkpoint), content)
    with atomic_write(path) as file:
        file.write(content.getbuffer())


def is_damaged(path: Path) -> bool:
    """Check the archive's checksums, which `torch.load` does not."""
    status = path.stat()
    return _is_damaged(path.absolute(), status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=8)
def _is_damaged(path: Path, *version: int) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except Exception as error:  # a damaged archive fails in many ways; these three are the file system's faults
        return getattr(error, "errno", None) not in (errno.EACCES, errno.EIO, errno.ESTALE)


def read_checkpoint(path: Path) -> Checkpoint:
    checkpoint = read_weights_file(path)
    if not isinstance(checkpoint.get("format"), int) or "architecture" not in checkpoint:
        raise UserError(
            f"{path} is not an nnet checkpoint. If it is a network's authors', start from it with pretrained=, "
            "or build the model with nnet.import_checkpoint(path, architecture)."
        )
    if is_damaged(path):
        raise UserError(f"{path} is damaged: its checksums do not match. Copy it again, or use another one.")
    if checkpoint["format"] > FORMAT:
        raise UserError(f"{path} was written by nnet {checkpoint['nnet']}, in a newer format. Upgrade nnet.")
    return checkpoint


def restore_weights(model: TrainableModel, checkpoint: Checkpoint, path: Path, strict: bool = True) -> bool:
    """Load the weights and their average. Return whether all fitted; with `strict`, a misfit changes nothing."""
    if not (causes := list(differences(checkpoint["architecture"], model.architecture_spec()))):
        model.take_shapes(checkpoint["weights"])
    saved = checkpoint["weights"]
    current = model.state_dict()
    matching = {
        name: value for name, value in saved.items() if name in current and _shape(value) == _shape(current[name])
    }
    mismatched = sorted((saved.keys() | current.keys()) - matching.keys())
    causes = causes or [_mismatch(name, saved, current) for name in mismatched]
    if strict:
        if causes:
            more = "; and more" if len(causes) > 4 else ""
            if current.keys() < saved.keys() and causes[0].endswith("only there"):
                more += ". If the model makes these in prepare(), make them in take_shapes() too"
            raise UserError(
                f"{path} is a checkpoint of another architecture: {'; '.join(causes[:4])}"
                f"{more}. Use the config and options that made it, "
                "or pass --no_strict to start training from the weights that fit."
            )
    elif not matching.keys() & dict(model.named_parameters()).keys():
        raise UserError(f"{path} is a checkpoint of another architecture, and none of its weights fit. Check the path.")
    elif causes:
        log.warning(
            "%s is of another architecture: %s. Not loaded: %s.", path, causes[0], ", ".join(mismatched) or "none"
        )
    model.load_state_dict(matching, strict=False)
    model._note_training_code_of(checkpoint["architecture"])

    decay = model.ema.decay if model.ema is not None else checkpoint["ema"] and checkpoint["ema"]["decay"]
    model.ema = None if decay is None else EMA(decay)
    if model.ema is not None and checkpoint["ema"]:
        model.ema.updates = checkpoint["ema"]["updates"]
        model.ema.weights = {name: value for name, value in checkpoint["ema"]["weights"].items() if name in matching}
    return not causes


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None


def _mismatch(name: str, saved: dict[str, Any], current: dict[str, Any]) -> str:
    if name in saved and name in current:
        return f"{name} is {_shape(saved[name])} there and {_shape(current[name])} here"
    return f"{name} is only {'there' if name in saved else 'here'}"
