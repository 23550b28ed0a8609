"""Where a user's processes keep what they share and can do without."""

import os
from pathlib import Path

import platformdirs


def cache_root() -> Path:
    return Path(os.environ.get("WAKELINE_CACHE") or platformdirs.user_cache_dir("wakeline"))
