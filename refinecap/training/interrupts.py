"""Defers SIGTERM and SIGINT until the training state is consistent."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class TrainingInterrupt(BaseException):
    """Raised when SIGTERM or SIGINT stops training."""


class SignalHandler:
    def __init__(self) -> None:
        self.pending = False
        self._raise_immediately = False

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Within this block, a signal only sets `pending`."""
        # Only the main thread can install handlers or receive signals.
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
            if is_main_thread
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    @contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """Within this block, a signal raises `TrainingInterrupt`, so it must not mutate state."""
        self._raise_immediately = True
        try:
            yield
        finally:
            self._raise_immediately = False

    def _handle_signal(self, *_: object) -> None:
        self.pending = True
        if self._raise_immediately:
            self._raise_immediately = False
            raise TrainingInterrupt
