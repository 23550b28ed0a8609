"""Fences that begin and end over crews whose positions are old."""

import subprocess
import sys
from pathlib import Path


def test_warnings_go_by_the_clock():
    command = [
        sys.executable,
        "-m",
        "wakeline",
        "test",
        Path(__file__).with_name("slow_crews.yaml"),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
