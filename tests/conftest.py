import pytest
import torch


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """A private LUT cache, a fixed seed, and one thread for each of the test processes."""
    monkeypatch.setenv("SECATEUR_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def stopped_clock(monkeypatch):
    """A run takes as long as it says, for the formulaic target."""
    monkeypatch.setattr("secateur.compiler.timing.milliseconds", lambda run: run())
