"""A real `dask scheduler` and its `dask worker`s, each a process that a test may kill or stop."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

from tests.support import eventually, unavailable


class DaskCluster:
    def __init__(self, folder, host="127.0.0.1"):
        if not find_spec("distributed"):
            unavailable("Dask is not installed")
        self._folder, self._host, self._processes = folder, host, {}
        self.address = None

    def start_scheduler(self, port=0, within=()):
        """`within` goes before the command, as `ip netns exec NAME` does."""
        (file := self._folder / "scheduler.json").unlink(missing_ok=True)
        arguments = "scheduler", "--port", str(port), "--scheduler-file", file
        self._start("scheduler", arguments, self._host, within, {})

        def address():
            with suppress(OSError, ValueError):
                return json.loads(file.read_text())["address"]

        self.address = eventually(address, "the scheduler to listen")

    def add_worker(self, name, *, host=None, within=(), variables=None):
        arguments = "worker", self.address, "--name", name, "--nthreads", "1", "--no-nanny"
        arguments += "--local-directory", self._folder / "scratch"
        self._start(name, arguments, host or self._host, within, variables or {})

    def wait_for(self, *workers):
        for name in workers:
            log = self._folder / f"{name}.log"
            eventually(lambda log=log: "Registered to" in log.read_text(), f"the worker {name}")

    def send(self, name, sign=signal.SIGKILL):
        self._processes[name].send_signal(sign)

    def pid(self, name):
        return self._processes[name].pid

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _start(self, name, arguments, host, within, variables):
        listening = "--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0"
        command = [*within, sys.executable, "-m", "dask", *arguments, *listening]
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | variables
            )
