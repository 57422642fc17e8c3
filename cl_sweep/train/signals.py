"""Signals only set a flag; the run saves between two pieces of work."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class StopRequest:
    def __init__(self) -> None:
        self.signals: list[signal.Signals] = []

    def __bool__(self) -> bool:
        return bool(self.signals)

    @property
    def exit_code(self) -> int:
        return 128 + self.signals[0]

    def handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and signal.SIGINT in self.signals:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signals.append(signal.Signals(number))


@contextmanager
def stop_on_signals() -> Iterator[StopRequest]:
    stop = StopRequest()
    # Python allows handlers in the main thread only.
    numbers = (
        (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2) if threading.current_thread() is threading.main_thread() else ()
    )
    previous = {number: signal.signal(number, stop.handle) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def signal_when_orphaned(number: int) -> None:
    """For a child process, which would otherwise outlive a parent that is killed."""

    def watch(parent: Any) -> None:
        parent.join()
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()
