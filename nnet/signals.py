"""The signals that ask a run to stop."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_received: list[int] = []


class Stopped(SystemExit):
    """A signal ended the run in good order. Uncaught, it exits with the status that a shell gives for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def received() -> int:
    """Return the first signal that `deferred` is holding back, or 0."""
    return _received[0] if _received else 0


def stop_if_asked() -> None:
    if number := received():
        raise Stopped(number)


@contextmanager
def deferred() -> Iterator[None]:
    """Only take note of the stop signals. A second Ctrl-C acts at once, and one that was not acted on, at the end."""
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
        yield
        return
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def note(number: int, _: object) -> None:
        _received.append(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, before[signal.SIGINT])

    for number in STOP_SIGNALS:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        late = received()
        _received.clear()
    if late:
        signal.raise_signal(late)


@contextmanager
def blocked(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Block signals in this thread. A process started meanwhile is born with them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
