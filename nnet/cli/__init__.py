"""From a command line to a run."""

from nnet.cli.entry import main

__all__ = ["main"]
