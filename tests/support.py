"""What tests in every folder share."""

import os
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("WAKELINE_SHARED", ROOT.parent / "shared"))
PATIENCE_S = int(os.environ.get("WAKELINE_PATIENCE_S", 120))


def unavailable(reason):
    """Skip a test that cannot run here. In CI everything must be able to run."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared(path):
    """A file of the real data and cases that are kept beside the repository."""
    if not (SHARED / path).exists():
        unavailable(f"{SHARED / path} is missing")
    return SHARED / path


def eventually(look, what="it", patience=PATIENCE_S, longest_pause=0.005):
    """What `look` gives, once that is true."""
    deadline, pause = time.monotonic() + patience, 0.005
    while not (found := look()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)
    return found
