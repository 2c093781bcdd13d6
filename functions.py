"""Helpers for scripts and notebooks in this checkout."""

from nnet.cli.loading import load_datasets, load_model
from nnet.training.placement import get_open_port
from nnet.training.run_folder import find_last_checkpoint

__all__ = ["find_last_checkpoint", "get_open_port", "load_datasets", "load_model"]
