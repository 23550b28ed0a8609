import os
import subprocess
import sys
import time

import pytest

from wakeline.workspace.deploy import gauge


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how long a thread waited")
def test_a_process_that_gets_no_core_is_starved_and_one_that_waits_for_input_is_not(monkeypatch):
    monkeypatch.setattr(gauge, "_READ_EVERY_S", 0.1)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    scripts = "echo; read line", "echo; while :; do :; done"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with (
        subprocess.Popen(["sh", "-c", scripts[0]], **pipes) as waiting,
        subprocess.Popen(["sh", "-c", scripts[1]], **pipes) as working,
    ):
        try:
            assert waiting.stdout.readline() == working.stdout.readline() == b"\n"
            os.sched_setscheduler(working.pid, os.SCHED_IDLE, os.sched_param(0))
            idle, starved = gauge.Gauge(waiting.pid), gauge.Gauge(working.pid)
            deadline = time.monotonic() + 30
            # This loop is what takes the core.
            while not (starved.read({}) and starved.is_starved()):
                assert time.monotonic() < deadline
                assert not (idle.read({}) and idle.is_starved())
        finally:
            os.sched_setaffinity(0, cores)
            working.kill()
