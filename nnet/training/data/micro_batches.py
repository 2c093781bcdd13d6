"""Packing samples into micro-batches under a budget of cost, and lowering the budget when memory runs out."""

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
    """A sample's name and cost, which stay known after it is collated."""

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
    """`asked` is the user's budget, and `limit` the one in force. None means no limit."""

    def __init__(self, asked: int | None, unit: str, divisible: bool = True) -> None:
        self.asked = asked
        self.unit = unit
        self.divisible = divisible
        self.limit = asked if divisible else None
        self._failed_alone: set[SampleCost] = set()
        self._named: set[str] = set()

    def lower(self, failed: Sequence[Sequence[SampleCost]], when: str) -> None:
        """Take the samples of each micro-batch that ran out of memory. Raise if trying again cannot help."""
        if not self.divisible:
            raise UserError(
                f"out of memory {when}, and this model's batches cannot be divided. Lower batch_size. Or: {_CURES}"
            )
        for alone in (sample_costs[0] for sample_costs in failed if len(sample_costs) == 1):
            if alone in self._failed_alone:  # once may have been fragmentation, or another program
                size = f" ({alone.cost:,} {self.unit})" if alone.cost > 1 else ""
                raise UserError(f"{alone.name}{size} does not fit in memory even on its own. {_CURES}")
            self._failed_alone.add(alone)
        for total in (
            sum(sample_cost.cost for sample_cost in sample_costs) for sample_costs in failed if len(sample_costs) > 1
        ):
            self.limit = min(int(total * KEPT_AFTER_SHORTAGE), self.limit or total)
        smaller = f" with at most {self.limit:,} {self.unit} at once" if self.limit else ""
        log.warning("out of memory %s. Trying again%s.", when, smaller)

    def map(
        self, function: Callable[[list[T]], list[U]], items: Sequence[T], sample_costs: Sequence[SampleCost]
    ) -> list[U]:
        """Apply a function of batches to micro-batches under the budget, which is lowered whenever memory runs out."""
        results: dict[int, U] = {}
        while left := [place for place in range(len(items)) if place not in results]:
            for group in pack([sample_costs[place].cost for place in left], self.limit):
                places = [left[member] for member in group]
                try:
                    results.update(zip(places, function([items[place] for place in places]), strict=True))
                    continue
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                free_memory()
                self.lower([[sample_costs[place] for place in places]], "in a prediction")
                break
        self.note_success()
        return [results[place] for place in range(len(items))]

    def note_success(self) -> None:
        self._failed_alone.clear()

    def exceeded_by(self, sample_costs: Iterable[SampleCost]) -> list[SampleCost]:
        return [sample_cost for sample_cost in sample_costs if self.limit and sample_cost.cost > self.limit]

    def warn_of_oversized(self, sample_costs: Iterable[SampleCost]) -> None:
        for name, cost in sample_costs:
            if name not in self._named and len(self._named) < MAX_NAMED:
                self._named.add(name)
                log.warning(
                    "%s has %s %s, over the budget of %s. It goes through the model alone.%s",
                    name,
                    f"{cost:,}",
                    self.unit,
                    f"{self.limit:,}",
                    " Further such samples are not named." if len(self._named) == MAX_NAMED else "",
                )

    def state_dict(self) -> dict[str, Any]:
        return {"asked": self.asked, "limit": self.limit}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keep a limit that was lowered, unless another budget is asked for now."""
        if state["asked"] == self.asked and state["limit"] != self.limit:
            self.limit = state["limit"]
            log.info(
                "Memory ran out earlier in this run, so the budget stays at %s %s. --micro_batch_budget sets another.",
                f"{self.limit:,}",
                self.unit,
            )
