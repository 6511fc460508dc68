"""Putting SIGTERM and Ctrl-C off until the run has been saved."""

import inspect
import signal
import threading
from typing import Any, NoReturn, Self


class Interrupts:
    """While entered, the first of these signals is only noted in `received`. A second one acts at once."""

    def __init__(self, enabled: bool) -> None:
        self.received = 0
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:  # a callback may have set its own since
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        self.received = number
        self.__exit__()

    def stop(self, number: int) -> NoReturn:
        """Calls the program's own handler, and unless that raises, ends the program as the signal would have."""
        self.__exit__()
        if callable(handler := self._previous.get(number)):
            handler(number, inspect.currentframe())
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
