"""The most that one pass through the model may cost: keeping under it, and lowering it when memory is short."""

import gc
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from nnet.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

KEPT_AFTER_SHORTAGE = 0.75
MAX_NAMED = 5
# Libraries below torch, and its allocator on a CPU, raise a plain RuntimeError.
_SHORTAGE_WORDS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
_CURES = "Use a device with more memory, --precision bf16, or in training --activation_checkpointing."


class SampleCost(NamedTuple):
    """What is known of a sample once its data are in a batch."""

    name: str
    cost: int


def is_out_of_memory(error: BaseException) -> bool:
    worded = isinstance(error, RuntimeError) and any(words in str(error) for words in _SHORTAGE_WORDS)
    return worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def pack(costs: Sequence[int], limit: int | None, at_least: int = 1) -> list[list[int]]:
    """Group positions so that each group costs at most `limit` or has one member: first fit, largest first."""
    groups: list[list[int]] = []
    for part in range(min(at_least, len(costs))):
        members: list[list[int]] = []
        room: list[float] = []
        for position in sorted(range(part, len(costs), at_least), key=lambda position: -costs[position]):
            chosen = next((number for number, left in enumerate(room) if costs[position] <= left), len(room))
            if chosen == len(room):
                members.append([])
                room.append(limit or math.inf)
            members[chosen].append(position)
            room[chosen] -= costs[position]
        groups += map(sorted, members)
    return groups


class MicroBatchBudget:
    def __init__(self, asked: int | None, unit: str, divisible: bool = True) -> None:
        self.asked, self.unit, self.divisible = asked, unit, divisible
        self.limit = asked if divisible else None
        self._failed_alone: set[SampleCost] = set()
        self._named: set[str] = set()

    def lower(self, failed: Sequence[Sequence[SampleCost]], when: str) -> None:
        """Take the samples of each pass that ran out of memory. Raise if trying again cannot help."""
        if not self.divisible:
            raise UserError(
                f"out of memory {when}, and this model's batches cannot be divided. Lower batch_size. Or: {_CURES}"
            )
        for alone in (weights[0] for weights in failed if len(weights) == 1):
            if alone in self._failed_alone:  # once may have been fragmentation, or another program
                size = f" ({alone.cost:,} {self.unit})" if alone.cost > 1 else ""
                raise UserError(f"{alone.name}{size} does not fit in memory even on its own. {_CURES}")
            self._failed_alone.add(alone)
        for total in (sum(weight.cost for weight in weights) for weights in failed if len(weights) > 1):
            self.limit = min(int(total * KEPT_AFTER_SHORTAGE), self.limit or total)
        smaller = f" with at most {self.limit:,} {self.unit} at once" if self.limit else ""
        log.warning("out of memory %s. Trying again%s.", when, smaller)

    def map(self, function: Callable[[list[T]], list[U]], items: Sequence[T], weights: Sequence[SampleCost]) -> list[U]:
        """Apply a function of batches to pieces under the budget, which is lowered whenever memory runs out."""
        results: dict[int, U] = {}
        while left := [place for place in range(len(items)) if place not in results]:
            for group in pack([weights[place].cost for place in left], self.limit):
                places = [left[member] for member in group]
                try:
                    results.update(zip(places, function([items[place] for place in places]), strict=True))
                    continue
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                free_memory()
                self.lower([[weights[place] for place in places]], "in a prediction")
                break
        self.sufficed()
        return [results[place] for place in range(len(items))]

    def sufficed(self) -> None:
        self._failed_alone.clear()

    def exceeded_by(self, weights: Iterable[SampleCost]) -> list[SampleCost]:
        return [weight for weight in weights if self.limit and weight.cost > self.limit]

    def name_too_large(self, weights: Iterable[SampleCost]) -> None:
        for name, cost in weights:
            if name not in self._named and len(self._named) < MAX_NAMED:
                self._named.add(name)
                log.warning(
                    "%s has %s %s, over the budget of %s. It goes through the model alone.%s",
                    *(name, f"{cost:,}", self.unit, f"{self.limit:,}"),
                    " Further such samples are not named." * (len(self._named) == MAX_NAMED),
                )

    def state_dict(self) -> dict[str, Any]:
        return {"asked": self.asked, "limit": self.limit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keep a limit that was lowered, unless another budget is asked for now."""
        if state["asked"] == self.asked and state["limit"] != self.limit:
            self.limit = state["limit"]
            log.info(
                "Memory ran out earlier in this run, so the budget stays at %s %s. --micro_batch_budget sets another.",
                *(f"{self.limit:,}", self.unit),
            )
