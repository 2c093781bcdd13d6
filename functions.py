"""Helpers for scripts and notebooks in this checkout."""

from nnet.experiments.loading import load_datasets, load_model
from nnet.training.checkpointing.run_folder import find_last_checkpoint
from nnet.training.distributed.environment import get_open_port

__all__ = ["find_last_checkpoint", "get_open_port", "load_datasets", "load_model"]
