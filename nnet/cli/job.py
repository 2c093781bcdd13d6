"""Opens the SLURM jobs that nnet 0.1.0 pickled, which may still be queued or be requeued after an upgrade.

Such a pickle names three classes by their old modules, this one first. New jobs are in slurm/job.py.
"""

import sys
from typing import Any

from nnet.cli.resolve import ResolvedCommand
from nnet.cli.slurm import job
from nnet.cli.slurm.resources import Resources
from nnet.options import EarlierRun

__all__ = ["Job", "Plan", "Resources"]

sys.modules["nnet.cli.planning"] = sys.modules["nnet.cli.resources"] = sys.modules[__name__]


class Plan:
    """Receives the fields of what is now a `ResolvedCommand`."""


class Job(job.Job):
    def __setstate__(self, state: dict[str, Any]) -> None:
        if "plan" in state:
            fields = vars(state.pop("plan"))
            fields["model_override"] = fields.pop("whole_model")
            fields["earlier"] = EarlierRun(**fields["earlier"])
            state["command"] = ResolvedCommand(**fields)
        vars(self).update(state)
