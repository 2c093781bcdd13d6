"""When a simulation compiles."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from nnet.errors import UserError, first_line, one_of
from nnet.simulation.engine.kernels import Kernel, compile_kernel, path_of
from nnet.simulation.engine.span import Blocks, Span, Tensors
from nnet.training.compile.blocks import cause_of

log = logging.getLogger(__name__)

# Compiling takes about a minute, and then saves over half of the time. Waiting this long for it at most doubles the
# loss, whenever the simulation ends.
SECONDS_THAT_REPAY = 90.0


class Policy:
    """ "on" and "off" never switch. "auto" turns on once the eager calls have taken long enough."""

    def __init__(self, choice: str) -> None:
        one_of("compile", choice, ("auto", "on", "off"))
        self.choice = choice
        self._calls = 0
        self._seconds = 0.0

    @property
    def is_due(self) -> bool:
        return self.choice == "on" or (self.choice == "auto" and self._seconds >= SECONDS_THAT_REPAY)

    @property
    def reason(self) -> str:
        return "as asked" if self.choice == "on" else f"{self._calls:,} eager calls have taken {self._seconds:.0f} s"

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._calls += 1
        self._seconds += time.perf_counter() - start

    def give_up(self, reason: str) -> None:
        if self.choice == "on":
            raise UserError(f"cannot compile the potential ({reason}). Set compile to 'off'.") from None
        log.warning("cannot compile the potential (%s), so it goes on eagerly.", reason)
        self.choice = "off"


class Spans:
    """Runs each span compiled or eagerly, as the policy says."""

    def __init__(self, blocks: Blocks, policy: Policy) -> None:
        self.blocks = blocks
        self.policy = policy
        self._files: dict[Span, tuple[Path, bool]] = {}  # with whether it was there at first, so as to look only once
        self._kernels: dict[Span, Kernel] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy, which may go to another machine, finds its kernels again."""
        return vars(self) | {"_files": {}, "_kernels": {}}

    def is_compiled(self, span: Span, inputs: Iterable[str]) -> bool:
        """Whether `run` would take compiled code for inputs of these names."""
        if self.policy.choice == "off":
            return False
        if span not in self._files:
            path = path_of(self.blocks, span, inputs)
            self._files[span] = path, os.path.exists(path)
        return self._files[span][1] or self.policy.is_due

    def run(self, span: Span, inputs: Mapping[str, Tensor]) -> Tensors:
        if span not in self._kernels and self.is_compiled(span, inputs):
            try:
                self._make_kernel(span, inputs)
            except Exception as error:
                self.policy.give_up(cause_of(error))
        if span in self._kernels:
            return self._kernels[span](inputs)
        with self.policy.timing():
            return self.blocks(span, inputs)

    def _make_kernel(self, span: Span, inputs: Mapping[str, Tensor]) -> None:
        path, _ = self._files[span]
        if not path.exists():
            log.info("Compiling the potential (%s). Each kernel takes about a minute, once.", self.policy.reason)
            compile_kernel(path, self.blocks, span, inputs)
        elif not self._kernels:
            log.info("Using the compiled potential in %s.", path.parent)
        try:
            self._kernels[span] = Kernel(path, self.blocks)
        except (OSError, RuntimeError) as error:
            raise UserError(f"{path} does not load; delete it: {first_line(error)}") from None
