import pytest

from tests.scale.support import TINY, assert_same, run
from tests.servers import azure, s3  # noqa: F401
from wakeline.connectors.file import FileSource
from wakeline.engine import batch
from wakeline.engine.sorting import SpillFile
from wakeline.formats.rows import pieces


@pytest.fixture(autouse=True)
def few_rows_come_in_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_BUFFERS_LOADED_WHOLE", 0)


@pytest.fixture
def spills(monkeypatch):
    """The runs that were written to disk."""
    written, write = [], SpillFile.write
    monkeypatch.setattr(SpillFile, "write", lambda *a: written.append(write(*a)) or written[-1])
    return written


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    """Runs an analytic in memory and then in tiny pieces, and expects the same of both."""

    def compare(source, steps=None):
        whole = run(tmp_path, source, steps, "whole")
        with monkeypatch.context() as patch:
            patch.setenv("WAKELINE_BUFFER_MB", TINY)
            patch.setattr(batch, "BATCH_ROWS", 60)
            patch.setattr(FileSource, "load", lambda *_: pytest.fail("It was loaded whole."))
            assert_same(run(tmp_path, source, steps, "pieces"), whole)
        return whole

    return compare
