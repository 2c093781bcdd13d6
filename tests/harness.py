"""Running the command line in real processes, and reading what they leave."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import nnet.cli
from nnet.training.checkpointing.run_folder import find_last_checkpoint
from nnet.training.distributed.environment import get_open_port

ROOT = Path(__file__).parent.parent
PARTS = ("id", "ood_ads", "ood_cat", "ood_both")

# Each command is a process of its own, forked from a server that has done the slow imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "nnet.cli.dispatch",
        "nnet.datasets.atoms.oc20.dataset",
        "nnet.experiments.fine_tuning",
        "nnet.models.atoms.importing",
        "nnet.models.proteins.importing",
        "nnet.models.scenes.view_synthesis",
        "nnet.simulation.report.build",
        "torch._dynamo",
        "nnet.training.callbacks.tensorboard",
        "matplotlib.figure",
        "matplotlib.backends.backend_pdf",
    ]
)


@dataclass
class Result:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words):
        """Assert the contract for a user's mistake: status 2, one message that names the cause, no traceback."""
        assert self.status == 2, self.out + self.err
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        for word in words:
            assert str(word) in self.err


def _main(words, cwd, environment, streams):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()  # the fork server has the variables of whichever test started it
    os.environ.update(environment)
    for descriptor, path in zip((1, 2), streams, strict=True):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.exit(nnet.cli.main(words))


class Command:
    def __init__(self, *words, cwd, **variables):
        self.streams = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        arguments = [str(word) for word in words], cwd, environment, [stream.name for stream in self.streams]
        self.process = CONTEXT.Process(target=_main, args=arguments)
        self.process.start()
        self.pid = self.process.pid
        with suppress(ProcessLookupError):  # a signal to its group must find one
            wait_until(lambda: os.getpgid(self.pid) == self.pid)

    def poll(self):
        return self.process.exitcode

    def wait(self):
        self.process.join(300)
        self.process.kill()
        return Result(self.process.exitcode, *(stream.read() for stream in self.streams))

    def live_processes(self):
        """List the command's own process and all that it started."""
        listing = subprocess.check_output(["/bin/ps", "-e", "-o", "pid=,pgid=,stat="], text=True)
        rows = map(str.split, listing.splitlines())
        return [int(pid) for pid, group, state in rows if int(group) == self.pid and "Z" not in state]


def run_ranks(count, *words, cwd):
    """Start a command as torchrun does, but without the slow imports. Return each rank's result."""
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": get_open_port()}
    commands = [Command(*words, cwd=cwd, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(count)]
    return [command.wait() for command in commands]


def extend(config, text):
    config.write_text(config.read_text() + textwrap.dedent(text))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def metrics(folder, split=None):
    """Return the lines of metrics.jsonl without their clock."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in line.items() if k != "seconds"} for line in lines if split in (None, line["split"])]


def last_checkpoint(folder):
    return torch.load(find_last_checkpoint(folder), weights_only=True)


def assert_same_run(first, second):
    """Assert equal weights, averages, optimiser moments and logs, bit for bit."""
    checkpoints = last_checkpoint(first), last_checkpoint(second)
    parts = [
        (each["weights"], (each["ema"] or {}).get("weights", {}), each["training"]["optimizer"]) for each in checkpoints
    ]
    plain = [
        [weights.pop(name) for name in list(weights) if not torch.is_tensor(weights[name])] for weights, _, _ in parts
    ]
    assert plain[0] == plain[1]
    torch.testing.assert_close(*parts, rtol=0, atol=0)
    assert metrics(first) == metrics(second)


def assert_close_logs(first, second, tolerance=1e-4):
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert all(ours.pop(name, None) == theirs.pop(name, None) for name in ("split", "checkpoint"))
        assert ours == pytest.approx(theirs, rel=tolerance, abs=1e-6)


def close(ours, expected, tolerance):
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0, check_dtype=False)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
