import random
from collections import Counter

import numpy as np
import pytest

from nnet.training.data.load_balancing import trade
from nnet.training.data.micro_batches import pack
from nnet.training.data.samplers import EvaluationSampler, TrainingSampler, shuffled
from nnet.training.data.sources import fixed_subset
from nnet.training.distributed.context import DistributedContext


def global_batches(samplers):
    return [sorted(index for share in shares for index in share.indices) for shares in zip(*samplers, strict=True)]


def training(size, batch_size, ranks, start, stop):
    samplers = [
        TrainingSampler(size, DistributedContext(rank, ranks), batch_size, shuffle=True, seed=1)
        for rank in range(ranks)
    ]
    for sampler in samplers:
        sampler.start, sampler.stop = start, stop
    return global_batches(samplers)


@pytest.mark.parametrize("seed", range(25))
def test_global_batches_cover_each_epoch_once_however_they_are_divided_or_resumed(seed):
    draw = random.Random(seed).randint
    size, batch_size = (draw(1, 40), draw(1, 9)) if seed % 5 else (draw(5000, 9000), draw(1, 5000))
    steps = -(-size // batch_size)
    alone, start = training(size, batch_size, 1, 0, 2 * steps), draw(0, 2 * steps)
    for epoch in (alone[:steps], alone[steps:]):
        assert sorted(index for batch in epoch for index in batch) == list(range(size))
    assert training(size, batch_size, draw(2, 5), start, 2 * steps) == alone[start:]


def test_each_epoch_has_its_own_order():
    batches = training(30, 10, 1, 0, 6)
    assert batches[:3] != batches[3:]


def test_every_order_of_three_is_about_as_likely():
    orders = Counter(tuple(shuffled(np.arange(3), 3, seed)) for seed in range(300))
    assert len(orders) == 6 and all(25 < count < 75 for count in orders.values())


def test_the_middle_of_an_epoch_of_all_of_oc20_is_spread_over_the_whole_set():
    size = 134_000_000
    indices = np.concatenate(training(size, 500, 1, 100_000, 100_020))
    assert len(set(indices)) == 10_000 and all(850 < count < 1150 for count in np.histogram(indices, 10, (0, size))[0])


@pytest.mark.parametrize("seed", range(25))
def test_evaluation_takes_each_sample_once_or_a_subset_that_ignores_the_ranks(seed):
    draw = random.Random(seed).randint
    size, ranks, batch_size = draw(1, 30), draw(1, 5), draw(1, 7)
    for most in (None, draw(1, 30)):
        samplers = [
            EvaluationSampler(fixed_subset(size, most), DistributedContext(n, ranks), batch_size) for n in range(ranks)
        ]
        taken = [index for batch in global_batches(samplers) for index in batch]
        assert taken == fixed_subset(size, most).tolist()
        assert len(set(taken)) == min(size, most or size) and set(taken) <= set(range(size))


@pytest.mark.parametrize("seed", range(25))
def test_packing_keeps_every_sample_and_only_a_lone_one_exceeds_the_budget(seed):
    draw = random.Random(seed).randint
    costs, limit, at_least = [draw(1, 50) for _ in range(draw(0, 30))], draw(1, 120), draw(1, 4)
    groups = pack(costs, limit, at_least)
    assert sorted(position for group in groups for position in group) == list(range(len(costs)))
    assert all(len(group) == 1 or sum(costs[position] for position in group) <= limit for group in groups)
    assert min(at_least, len(costs)) <= len(groups) <= 2 * sum(costs) / limit + at_least


@pytest.mark.parametrize("seed", range(25))
def test_two_ranks_trade_until_their_costs_are_within_a_few_percent(seed):
    draw = random.Random(seed).randint
    first, second = ([draw(200, 8000) for _ in range(8)] for _ in range(2))
    given, taken = trade(first, second)
    after = sum(first) - sum(first[position] for position in given) + sum(second[position] for position in taken)
    assert after == pytest.approx((sum(first) + sum(second)) / 2, rel=0.03)
