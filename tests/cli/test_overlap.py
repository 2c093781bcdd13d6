"""The all-reduce during the backward pass. Buckets are made so small that each layer has its own."""

import ase.io
import pytest
import torch
from force_fields import GAUNT
from harness import assert_close_logs, assert_same_run, extend, last_checkpoint, run_ranks
from structures import labelled_slabs

DEEP = """
import os, pathlib
from torch.utils.checkpoint import checkpoint
from nnet.training.distributed import context, reducer

reducer.BUCKETS, reducer.SMALLEST_BUCKET = 12, 1
RANK = int(os.environ["RANK"])
started = []
start = context.DistributedContext.start_all_reduce_sum_
context.DistributedContext.start_all_reduce_sum_ = lambda self, x: started.append(x) or start(self, x)


class Deep(nnet.Model):
    def __init__(self, **training):
        super().__init__(**training)
        self.first, self.last = torch.nn.Linear(3, 8), torch.nn.Linear(8, 1)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(5))
        self.rare, self.unused, self.frozen, self.early = (torch.nn.Linear(8, 8) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.step = 0

    def forward(self, batch):
        hidden = self.first(batch["x"])
        if self.training and self.step:
            hidden.register_hook(lambda _: self.at_the_first_layer(len(hidden)))
        hidden = self.early(hidden)  # registered last, and yet its gradient is among the last
        if self.step in (5, 9):  # a second gradient for a layer that seemed done
            hidden = checkpoint(self.layers[4], hidden, use_reentrant=True)
        for layer in self.layers:
            hidden = hidden + layer(self.frozen(hidden)).tanh()
        if (chosen := batch["y"] > 1.5).any():
            hidden = hidden + chosen[:, None] * self.rare(hidden)
        return self.last(hidden)[:, 0]

    def at_the_first_layer(self, samples):
        if RANK == 0:
            with open("started.txt", "a") as file:
                print(self.step, len(started), file=file)
        if self.step == 7 and self.layers[3].weight.grad is not None:  # no hook of autograd's tells of this
            self.layers[3].weight.grad[0] = 0
        if self.step == 3 and RANK == 1 and samples > 1:
            raise torch.OutOfMemoryError

    def losses(self, batch):
        return {"error": (self(batch) - batch["y"]).square().sum()}


class Steer(nnet.Callback):
    def on_start(self, run):
        self.after_step(run)

    def after_step(self, run):
        started.clear()
        model.step = run.step + 1
        model.layers[1].requires_grad_(model.step < 11)


torchs = lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
model = Deep(optimizer=torchs if nnet.option("torchs", False) else nnet.AdamW(lr=0.01), clip_norm=5.0)
evaluation_dataset = []
callbacks = [Steer()]
"""


def assert_as_on_one_process_and_resumes(toy_ranks, tmp_path, count, words, stops):
    toy_ranks(1, *words, "--callback_path", "one")
    (tmp_path / "started.txt").unlink()
    assert "out of memory at step 3" in toy_ranks(count, *words, "--callback_path", "whole").err
    lines = [tuple(map(int, line.split())) for line in (tmp_path / "started.txt").read_text().splitlines()]
    assert_close_logs(tmp_path / "one", tmp_path / "whole")
    torch.testing.assert_close(*(last_checkpoint(tmp_path / name)["weights"] for name in ("one", "whole")))
    for stop in stops:
        toy_ranks(count, *words, "--callback_path", "parts", "--load_last", "--max_steps", stop)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    return lines


@pytest.mark.parametrize("torchs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_buckets_start_in_the_backward_pass_and_change_no_number(toy_ranks, toy_config, tmp_path, torchs):
    """Three ranks, since a sum of two has only one order. A resumed step overlaps nothing, unlike the whole run's."""
    extend(toy_config, DEEP)
    words = "batch_size=5", f"torchs={torchs}"  # an epoch's last batch leaves two ranks idle
    lines = assert_as_on_one_process_and_resumes(toy_ranks, tmp_path, 3, words, stops=(8, 15))
    started = dict(lines)  # in each step's last pass
    assert started[1] == started[11] == 0  # the first steps with these parameters
    assert min(started[step] for step in (4, 8, 14)) >= 3
    assert lines.count((4, 0)) == 1  # the first of two micro-batches


def test_an_error_in_one_ranks_backward_pass_ends_all_while_buckets_are_under_way(toy_config, tmp_path):
    extend(toy_config, DEEP.replace("torch.OutOfMemoryError", "KeyError('only here')"))
    results = run_ranks(2, "-c", toy_config, cwd=tmp_path)
    assert [result.status for result in results] == [1, 1]
    assert "lost contact" in results[0].err and "only here" in results[1].err


@pytest.mark.slow
def test_eight_ranks_train_as_one_process_does_and_resume_bit_for_bit(toy_ranks, toy_config, tmp_path):
    extend(toy_config, DEEP)
    words = "batch_size=16", "epochs=6"  # an epoch's last batch leaves three ranks idle
    lines = assert_as_on_one_process_and_resumes(toy_ranks, tmp_path, 8, words, stops=(6, 12))
    assert dict(lines)[4] >= 3


WHOLE_STEP = """
import os
import ase.io, torch, torch._inductor
import nnet
from nnet.training.compile import blocks
from nnet.training.distributed import context, reducer

reducer.SMALLEST_BUCKET = 1
blocks.missing_compiler = lambda _: None
torch._inductor.standalone_compile = lambda graph, *_, **__: graph  # kernels would take a minute
start = context.DistributedContext.start_all_reduce_sum_
context.DistributedContext.start_all_reduce_sum_ = lambda self, x: print("reducing", flush=True) or start(self, x)

training_dataset = nnet.datasets.Structures("slabs.extxyz", batch_size=4)
network = nnet.networks.GauntNet(**GAUNT, blocks=1, max_degree=1)
model = nnet.models.ForceField(network, forces="gradient", optimizer=nnet.AdamW(lr=1e-3)).double()
epochs, step_log_period = 1, 1
"""


@pytest.mark.slow
def test_a_whole_compiled_step_is_reduced_once_after_it(tmp_path):
    ase.io.write(tmp_path / "slabs.extxyz", labelled_slabs(9))
    (tmp_path / "whole.py").write_text(f"GAUNT = {GAUNT}\n{WHOLE_STEP}")
    for count, choice in ((1, "off"), (2, "on")):
        results = run_ranks(count, "-c", "whole.py", "--compile", choice, "--callback_path", choice, cwd=tmp_path)
        assert all(result.succeeded() for result in results) and results[0].out.count("reducing") == 3
    assert_close_logs(tmp_path / "off", tmp_path / "on", 1e-8)
