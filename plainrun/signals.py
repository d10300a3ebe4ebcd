"""Requests to stop."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

T = TypeVar("T")

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Signals:
    """Notes Ctrl-C, SIGTERM and SIGHUP for the iteration's end. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number, self.at_once = 0, False

    def catch(self, cleanup: ExitStack) -> None:
        for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
            previous = signal.getsignal(number) or signal.SIG_DFL
            if not (previous is signal.SIG_IGN and number.name == "SIGHUP"):  # as under nohup
                signal.signal(number, self.note)
                cleanup.callback(signal.signal, number, previous)

    def note(self, number: int, frame: object) -> None:
        repeated, self.number = self.number == number == signal.SIGINT, number
        if repeated or self.at_once:
            self.at_once = False
            raise KeyboardInterrupt

    def interruptible(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that any signal may end, one that has come already included."""
        if self.number:
            raise KeyboardInterrupt
        try:
            self.at_once = True
            return function(*args)
        finally:
            self.at_once = False
