"""A child process for each rank, so that a crash, a hang or running out of memory costs only one candidate."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from math import ceil
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from uuid import uuid4

import cloudpickle
import torch

from seqloom.device import is_out_of_memory
from seqloom.trainer.distributed.ranks import Ranks, is_lost_contact
from seqloom.trainer.engine.hardware import Hardware
from seqloom.trainer.trial.measure import Measurer
from seqloom.trainer.trial.workload import Workload
from seqloom.utils.allocator import enable_tuning

_POLL_SECONDS = 0.2
_LONGEST_CAUSE = 200  # characters


@dataclass
class Failure(Exception):
    cause: str
    out_of_memory: bool = False
    is_consequence: bool = False  # of another rank's


@dataclass(frozen=True)
class _Reply:
    value: Any = None
    failure: dict[str, Any] | None = None  # the fields of a `Failure`


class Worker:
    """All ranks make the same calls. Their children form a process group of their own, and are replaced together."""

    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        self._workload = workload
        self._ranks = ranks
        self._process: subprocess.Popen[bytes] | None = None
        self._until_stopped = ExitStack()

    def call[T](self, method: Callable[[Measurer, Hardware], T], hardware: Hardware, seconds: float) -> T:
        """This rank's result. If any rank's child fails or takes over `seconds`, all raise the same `Failure`."""
        deadline = time.monotonic() + seconds
        if self._process is None:
            self._start(hardware)
        with suppress(BrokenPipeError, ConnectionResetError):  # polling finds out why
            self._connection.send((method, hardware, seconds))
        reply = None
        while True:
            reply = reply or self._poll(deadline, seconds)
            states = self._ranks.gather(None if reply is None else bool(reply.failure))
            if any(states):
                raise self._first_cause(reply or self._poll(deadline, seconds))
            if reply and None not in states:
                return reply.value

    def stop(self) -> None:
        """Waits for the child's end, so that its memory is free."""
        if self._process:
            with suppress(ProcessLookupError, PermissionError):  # it has ended. macOS says so by the second
                os.killpg(self._process.pid, signal.SIGKILL)  # with the compiler's processes
            self._process.wait()
            self._process = None
        self._until_stopped.close()

    def _start(self, hardware: Hardware) -> None:
        group_name = self._ranks.gather(f"trial-{uuid4().hex}")[0]
        self._connection, theirs = Pipe()
        self._until_stopped.callback(self._connection.close)
        self._output = self._until_stopped.enter_context(TemporaryFile())  # noqa: SIM115
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "TORCHELASTIC_USE_AGENT_STORE": "True",  # the children meet in their parents' store
        }
        with TemporaryFile() as job, theirs:
            # multiprocessing would run the user's script again. cloudpickle sends the classes that it defines.
            cloudpickle.dump((self._workload, hardware.asked, group_name), job)
            job.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"],
                stdin=job,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )

    def _poll(self, deadline: float, seconds: float) -> _Reply | None:
        assert self._process
        try:
            if self._connection.poll(_POLL_SECONDS):
                return self._connection.recv()
        except (EOFError, ConnectionResetError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
        if self._process.poll() is not None:
            return _Reply(failure=vars(self._death(self._process.returncode)))
        if time.monotonic() > deadline:
            return _Reply(failure=vars(Failure(f"no answer within {seconds:.0f} s")))
        return None

    def _death(self, status: int) -> Failure:
        if status == -signal.SIGKILL:
            return Failure("killed, probably for lack of memory", out_of_memory=True)
        if status < 0:
            return Failure(f"crashed with {signal.Signals(-status).name}")
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return Failure(f"exited with status {status}: {lines[-1][:_LONGEST_CAUSE] if lines else 'no message'}")

    def _first_cause(self, reply: _Reply | None) -> Failure:
        found = self._ranks.gather(reply.failure if reply else None)
        self.stop()
        failures = {rank: Failure(**fields) for rank, fields in enumerate(found) if fields}
        rank = min(failures, key=lambda rank: failures[rank].is_consequence)
        if any(fields != found[rank] for fields in found):
            failures[rank].cause += f" (rank {rank})"
        return failures[rank]


def serve(descriptor: int, parent: int) -> None:
    """The child's main function."""
    faulthandler.enable()
    enable_tuning()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    with suppress(OSError):  # where the host's memory runs out, Linux should kill this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection = Connection(descriptor)
    workload, asked, group_name = pickle.load(sys.stdin.buffer)
    measurer = None
    while True:
        method, hardware, seconds = connection.recv()
        signal.alarm(2 * ceil(seconds))  # a hang may hold the GIL, and the parent may be gone
        try:
            measurer = measurer or Measurer(workload, Ranks(asked, group_name))
            reply = _Reply(method(measurer, hardware))
        except Exception as error:
            reply = _Reply(failure=vars(_failure_of(error)))
        signal.alarm(0)
        connection.send(reply)


def _failure_of(error: Exception) -> Failure:
    if is_out_of_memory(error):
        return Failure("out of memory", out_of_memory=True)
    cause = next(filter(None, str(error).splitlines()), "")
    return Failure(f"{type(error).__name__}: {cause}"[:_LONGEST_CAUSE], is_consequence=is_lost_contact(error))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)
