import random

import pytest

from nnet.training.processes import Processes
from nnet.training.samplers import EvaluationSampler, TrainingSampler, fixed_subset


def global_batches(samplers):
    return [
        sorted(i for share in shares for piece in share.pieces for i in piece) for shares in zip(*samplers, strict=True)
    ]


def training(size, batch_size, ranks, pieces, start, stop):
    samplers = [
        TrainingSampler(range(size), Processes(rank, ranks), batch_size=batch_size, pieces=pieces, shuffle=True, seed=1)
        for rank in range(ranks)
    ]
    for sampler in samplers:
        sampler.start, sampler.stop = start, stop
    return global_batches(samplers)


@pytest.mark.parametrize("seed", range(25))
def test_global_batches_cover_each_epoch_once_however_they_are_divided_or_resumed(seed):
    draw = random.Random(seed).randint
    size, batch_size = draw(1, 40), draw(1, 9)
    steps = -(-size // batch_size)
    alone, start = training(size, batch_size, 1, 1, 0, 2 * steps), draw(0, 2 * steps)
    for epoch in (alone[:steps], alone[steps:]):
        assert sorted(index for batch in epoch for index in batch) == list(range(size))
    assert training(size, batch_size, draw(2, 5), draw(1, 4), start, 2 * steps) == alone[start:]


def test_each_epoch_has_its_own_order():
    batches = training(30, 10, 1, 1, 0, 6)
    assert batches[:3] != batches[3:]


@pytest.mark.parametrize("seed", range(25))
def test_evaluation_takes_each_sample_once_or_a_subset_that_ignores_the_ranks(seed):
    draw = random.Random(seed).randint
    size, ranks, batch_size = draw(1, 30), draw(1, 5), draw(1, 7)
    for most in (None, draw(1, 30)):
        samplers = [
            EvaluationSampler(range(size), Processes(rank, ranks), batch_size=batch_size, pieces=2, most=most)
            for rank in range(ranks)
        ]
        taken = [index for batch in global_batches(samplers) for index in batch]
        assert taken == fixed_subset(size, most).tolist()
        assert len(set(taken)) == min(size, most or size) and set(taken) <= set(range(size))
