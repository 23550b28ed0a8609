import gc
import os
import sys

import pytest
from hypothesis import settings

# Kernels check no index in production, so the tests must.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
# Handing tiny frames between threads would cost an eighth of the time.
os.environ.setdefault("POLARS_MAX_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Collecting thousands of tests makes few cycles, and many objects that live to the end.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def each_kernel_has_one_signature():
    """Another would be compiled in the middle of a user's run, when some rare input comes."""
    yield
    several = {
        f"{name}.{attribute}": value.signatures
        for name, module in list(sys.modules.items())
        if name.startswith("wakeline.")
        for attribute, value in vars(module).items()
        if type(value).__name__ == "CPUDispatcher"
        and not value.targetoptions.get("forceinline")
        and len(value.signatures) > 1
    }
    assert not several


@pytest.fixture(autouse=bool(os.environ.get("WAKELINE_TEST_SHARDS")))
def everything_on_shards(monkeypatch):
    from tests.scale.nearby import Nearby, use_shards

    losses = float(os.environ.get("WAKELINE_TEST_LOSSES", "0"))
    use_shards(monkeypatch, Nearby(int(os.environ["WAKELINE_TEST_SHARDS"]), losses))


@pytest.fixture
def sign_ins(tmp_path, monkeypatch):
    """No token and no refusal is known from another test. Gives the folder of the refusals."""
    from wakeline.connectors import tokens

    tokens.keeper_of.cache_clear()
    monkeypatch.setattr(tokens, "_folder", lambda: tmp_path / "sign-ins")
    return tmp_path / "sign-ins"
