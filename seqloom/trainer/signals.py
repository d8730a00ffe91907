"""Ends a run well: at a request, after a save, and when it hangs, with its stacks."""

import faulthandler
import os
import signal
import threading
from typing import Self

from seqloom.utils.console import check_terminal, output_lost
from seqloom.utils.errors import LostContact


class StopRequests:
    """Ctrl-C, SIGTERM, SIGUSR1, SIGHUP and a closed pipe ask to save and stop.

    Repeats change nothing, as launchers send them twice.
    """

    def __enter__(self) -> Self:
        self._received: list[int] = []
        # SIGUSR1 and SIGKILL end torchrun and `accelerate launch` without a word to their workers.
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        on_main_thread = threading.current_thread() is threading.main_thread()  # no other can have handlers
        self._previous = {number: signal.signal(number, self._receive) for number in numbers if on_main_thread}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        output_lost.clear()  # so that the caller's next run is not stopped too

    @property
    def is_requested(self) -> bool:
        has_lost_launcher = self._launcher is not None and self._launcher != os.getppid()
        return self.signal_number is not None or has_lost_launcher

    @property
    def signal_number(self) -> int | None:
        if self._received:
            return self._received[0]
        return signal.SIGPIPE if output_lost.is_set() else None

    def _receive(self, number: int, _frame: object) -> None:
        self._received.append(number)
        if number == signal.SIGHUP:
            check_terminal()


class Watchdog:
    """Ends the process if `heartbeat` is not called for `minutes`. Time spent suspended does not count."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes
        self._quiet_seconds = 0
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if self._minutes:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._done.set()

    def heartbeat(self) -> None:
        self._quiet_seconds = 0

    def _watch(self) -> None:
        while not self._done.wait(1):
            self._quiet_seconds += 1
            if self._quiet_seconds > 60 * self._minutes:
                try:
                    os.write(2, f"error: no progress for {self._minutes:g} minutes (hardware.hang_minutes)\n".encode())
                    faulthandler.dump_traceback(2)
                finally:
                    os._exit(LostContact.exit_status)  # the stuck thread would block any gentler exit
