import pytest

from wakeline.store.layers import parts


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(parts, "MOST_ROWS", 100)
