"""The state of a config's callbacks, in checkpoints."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nnet.training.callback import Callback
from nnet.training.optim.plain_state import StateEncoder, from_plain

log = logging.getLogger(__name__)

_METHODS = ("state_dict", "load_state_dict")


class CallbackStates:
    """A callback is known by its class's name, and by its place among those of that class."""

    def __init__(self, callbacks: Sequence[Callback], encoder: StateEncoder) -> None:
        self.encoder = encoder
        self.stateful: dict[str, Callback] = {}
        seen: Counter[str] = Counter()
        for callback in callbacks:
            name = type(callback).__name__
            seen[name] += 1
            saves, loads = (getattr(type(callback), each) is not getattr(Callback, each) for each in _METHODS)
            if saves and loads:
                self.stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
            elif saves or loads:
                log.warning("%s has only one of %s and %s, so a resume does not restore it.", name, *_METHODS)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: self.encoder.to_plain(callback.state_dict(), f"{name}.state_dict()")
            for name, callback in self.stateful.items()
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, callback in self.stateful.items():
            if name in saved:
                callback.load_state_dict(from_plain(saved[name], callback.state_dict))
            else:
                log.warning("the checkpoint has no state of the callback %s, which starts afresh.", name)
        for name in saved.keys() - self.stateful.keys():
            log.warning("the checkpoint has the state of a callback %s, which this run lacks.", name)
