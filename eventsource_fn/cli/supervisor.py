"""`worker --processes N`: keep so many workers running, behind one health port."""

from __future__ import annotations

import logging
import math
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress

import msgspec
from prometheus_client import CollectorRegistry, generate_latest, multiprocess

from ..app.policy import backoff
from ..hosts.worker.health import READY, Health, serving
from .supervised import PASSED_ON, VARIABLE

log = logging.getLogger("eventsource_fn")

_LONGEST_SILENCE = 20.0
_STEADY_SECONDS = 60.0  # A worker that has lived so long is restarted at once.
_MOST_FALSE_STARTS = 3


class _Child:
    def __init__(self, number: int, metrics_folder: str | None, before: _Child | None) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        variables = {VARIABLE: f"{number} {theirs.fileno()}"}
        if metrics_folder:
            variables["PROMETHEUS_MULTIPROC_DIR"] = metrics_folder
        with theirs:
            # In a session of its own, or Ctrl-C would reach it twice.
            self.process = subprocess.Popen(  # noqa: S603
                [sys.executable, "-m", "eventsource_fn", *sys.argv[1:]],
                stdin=subprocess.DEVNULL,
                env=os.environ | variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.crashes: int = before.crashes if before else 0
        self.false_starts: int = before.false_starts if before else 0  # in a row
        self.started_at = time.monotonic()
        self.restart_at: float | None = None  # once it has ended
        self.has_been_ready = False
        self._health, self._heard_at, self._unended = Health(), math.inf, b""

    @property
    def health(self) -> Health:
        if self.false_starts >= _MOST_FALSE_STARTS and not self.has_been_ready:
            return Health(False, False, "a worker keeps ending before it is ready")
        if self.restart_at is not None:
            return Health(problem="restarting")
        if self.has_been_ready and time.monotonic() - self._heard_at > _LONGEST_SILENCE:
            return Health(False, False, "it has stopped reporting")
        # One that has stopped is about to exit, and is then restarted.
        return Health(problem="restarting") if self._health.problem == "stopped" else self._health

    def listen(self) -> None:
        with suppress(OSError):
            *lines, self._unended = (self._unended + self.socket.recv(2**16)).split(b"\n")
            for line in lines:
                self._health = msgspec.json.decode(line, type=Health)
                self._heard_at = time.monotonic()
                self.has_been_ready |= self._health.is_ready


class Supervisor:
    def __init__(self, count: int, is_draining: bool) -> None:
        self._count = count
        self._is_draining = is_draining
        self._children: dict[int, _Child] = {}
        self._folder: str | None = None
        self._has_been_ready = self._is_stopping = False
        self._status = 0

    def run(self, health_address: str | None) -> int:
        """The exit status, once every worker has ended."""
        with ExitStack() as stack:
            if health_address is not None:
                self._folder = stack.enter_context(tempfile.TemporaryDirectory("-metrics"))
                port = stack.enter_context(serving(health_address, self._health, self._metrics))
                log.info("serving /livez, /readyz and /metrics on port %d", port)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, self._on_stop_signal)
            for number in PASSED_ON:
                signal.signal(number, lambda number, _: self._send(number))
            for place in range(self._count):
                self._start(place)
            while self._children:
                self._watch()
        return self._status

    def _watch(self) -> None:
        running = [it.socket for it in self._children.values() if it.restart_at is None]
        if select.select(running, [], [], 0.1)[0]:
            time.sleep(0.02)  # The socket of one that is ending stays readable.
        for place, child in list(self._children.items()):
            if child.restart_at is None:
                status = child.process.poll()
                child.listen()
                self._has_been_ready |= child.has_been_ready
                if status is not None:
                    self._on_exit(place, child, status)
            elif self._is_stopping:
                del self._children[place]
            elif time.monotonic() > child.restart_at:
                self._start(place)

    def _start(self, place: int) -> None:
        self._children[place] = child = _Child(place, self._folder, self._children.get(place))
        if self._is_stopping:  # The signal came while it was being started.
            child.process.terminate()

    def _on_exit(self, place: int, child: _Child, status: int) -> None:
        child.socket.close()
        child.false_starts = 0 if child.has_been_ready else child.false_starts + 1
        if self._folder:
            multiprocess.mark_process_dead(child.process.pid, self._folder)  # type: ignore[no-untyped-call]
        if self._is_stopping or (self._is_draining and status == 0):
            del self._children[place]
            # A worker that was still starting has no handler for the signal.
            self._status = self._status or int(status not in (0, -signal.SIGTERM))
        elif not self._has_been_ready and (status > 0 or child.false_starts >= _MOST_FALSE_STARTS):
            del self._children[place]
            log.error("a worker could not start, so all stop")
            self._status, self._is_stopping = max(status, 1), True
            self._send(signal.SIGTERM)
        else:
            is_steady = time.monotonic() - child.started_at > _STEADY_SECONDS
            child.crashes = 1 if is_steady else child.crashes + 1
            child.restart_at = time.monotonic() + backoff(child.crashes)
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            log.error("the worker %d has ended %s; starting another", child.process.pid, how)

    def _on_stop_signal(self, *_: object) -> None:
        was_stopping, self._is_stopping = self._is_stopping, True
        self._send(signal.SIGKILL if was_stopping else signal.SIGTERM)

    def _send(self, number: int) -> None:
        for child in list(self._children.values()):
            child.process.send_signal(number)

    def _health(self) -> Health:
        found = [child.health for child in list(self._children.values())]
        if problems := sorted((it for it in found if not it.is_ready), key=lambda it: it.is_live):
            return problems[0]
        is_whole = found and not self._is_stopping
        return READY if is_whole else Health(problem="stopping" if found else "starting")

    def _metrics(self) -> bytes:
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry, self._folder)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
