"""A system clock that a test can set, for the processes that it starts. It needs libfaketime."""

from pathlib import Path

from tests.support import unavailable

DAY_S = 86_400


class SystemClock:
    def __init__(self, folder, patience="5 min"):
        """`patience` is how long a step must last before Wakeline follows it."""
        libraries = sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        if not libraries:
            unavailable("libfaketime is not installed")
        self._file = Path(folder) / "faketime"
        self.set(0)
        self.env = {
            "LD_PRELOAD": str(libraries[0]),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
            "WAKELINE_CLOCK_PATIENCE": patience,
        }

    def set(self, ahead_s):
        """Of the true time. A process sees it within two seconds."""
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{ahead_s:+d}\n")
        draft.replace(self._file)
