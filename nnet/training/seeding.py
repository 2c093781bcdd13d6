"""Random numbers as a function of the seed and the position, so that no generator's state is ever saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(seed: int, *position: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr((seed, *position)).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed the global generators that a dataset may draw from."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed % 2**63)


def seed_everything(seed: int) -> None:
    seed_host(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed % 2**63)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave a calling program's random numbers as they were."""
    python = random.getstate()
    numpy = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@contextmanager
def repeatable_sums(device: torch.device) -> Iterator[None]:
    """On a CPU, forbid the atomic additions with which threads add in another order each time."""
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    memory: Any = torch.utils.deterministic
    filling = memory.fill_uninitialized_memory
    memory.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        memory.fill_uninitialized_memory = filling
