"""Evening out the cost of a batch among processes, since a step waits for the slowest."""

from collections.abc import Sequence
from itertools import product
from typing import TypeVar

from nnet.training.distributed.context import DistributedContext

T = TypeVar("T")

TOLERATED_GAP = 0.04  # of a rank's cost. Closing it would save half of that, which the message takes
MAX_TRADES = 4
MAX_CANDIDATES = 32  # samples of each rank that are considered for a trade


def balance(samples: list[T], costs: list[int], distributed: DistributedContext) -> list[T]:
    """Pair the rank that has most with the one that has least, and so on inwards, and let each pair trade samples.

    A rank thus sends one message, however many ranks there are, and no sample is read or preprocessed twice.
    """
    all_costs = distributed.all_gather(costs)
    order = sorted(range(distributed.world_size), key=lambda rank: sum(all_costs[rank]))
    partner = order[-1 - order.index(distributed.rank)]
    if partner == distributed.rank:
        return samples
    pair = sorted((distributed.rank, partner))
    leaving = trade(all_costs[pair[0]], all_costs[pair[1]])
    if not any(leaving):
        return samples
    mine = leaving[pair.index(distributed.rank)]
    arriving = distributed.send_recv(partner, [samples[position] for position in mine])
    return [sample for position, sample in enumerate(samples) if position not in mine] + arriving


def trade(first: Sequence[int], second: Sequence[int]) -> tuple[list[int], list[int]]:
    """Choose a few positions of each list to hand to the other, so that the two sums come close."""
    gap = sum(first) - sum(second)
    # -1 stands for giving nothing in return.
    offers = [dict(enumerate(costs[:MAX_CANDIDATES])) | {-1: 0} for costs in (first, second)]
    leaving: tuple[list[int], list[int]] = [], []
    for _ in range(MAX_TRADES):
        gaps = {(a, b): gap - 2 * (offers[0][a] - offers[1][b]) for a, b in product(*offers)}
        best = min(gaps, key=lambda positions: abs(gaps[positions]))
        if abs(gaps[best]) >= abs(gap) or abs(gap) <= TOLERATED_GAP * sum(first):
            break
        gap = gaps[best]
        for position, offer, chosen in zip(best, offers, leaving, strict=True):
            if position >= 0:
                chosen.append(position)
                del offer[position]
    return leaving
