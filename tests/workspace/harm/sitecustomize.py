"""In a workers' process, has the analytic `bad` do what the field `harm` of a row says."""

import ctypes
import hashlib
import logging
import os
import re
import sys
import threading
import time

HOARD = []
# What it has done in this process, and does not do again.
DONE = set()


def spin():
    while True:
        pass


def work(seconds):
    ends = time.thread_time() + seconds
    while time.thread_time() < ends:
        hashlib.sha256(bytes(2**20))


def fail_once():
    if "raise" not in DONE:
        DONE.add("raise")
        _ = 1 / 0


def stay():
    logging.getLogger("wakeline.harm").warning("I am still here.")
    threading.Event().wait()


HARMS = {
    "spin": spin,
    "work": lambda: work(0.1),
    "toil": lambda: work(1.5),
    "wait": threading.Event().wait,
    "hold the lock": lambda: re.match("(a+)+$", "a" * 64 + "!"),
    "sleep with the lock": lambda: ctypes.PyDLL(None).sleep(600),
    "crash": lambda: ctypes.string_at(1),
    "exit": lambda: os._exit(3),
    "raise": fail_once,
    "leak": lambda: len(HOARD) < 10 and HOARD.append(b"x" * 30_000_000),
    "leave a thread": lambda: threading.Thread(target=stay, daemon=True).start(),
}


def plant():
    from wakeline.engine.flow import Flow

    def step(self, arrivals, outcome, step=Flow.step):
        if "harm" in self.graph.steps and (rows := arrivals.rows.get("vans")) is not None:
            for harm in set(rows["harm"]) - {"none"}:
                HARMS[harm]()
        step(self, arrivals, outcome)

    Flow.step = step


if "--multiprocessing-fork" in sys.orig_argv:
    plant()
