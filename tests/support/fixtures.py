"""Datasets and servers that tests in any folder can ask for."""

import numpy as np
import pytest

from support import servers
from support.samples import write_tokens


@pytest.fixture(scope="session")
def lengths():
    return np.random.default_rng(0).integers(0, 61, 400)


@pytest.fixture(scope="session")
def data(tmp_path_factory, lengths):
    return write_tokens(tmp_path_factory.mktemp("tokens") / "data", lengths)


@pytest.fixture(scope="session")
def moto():
    with servers.moto_s3() as options:
        yield options


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with servers.seaweed_s3(tmp_path_factory.mktemp("seaweed")) as options:
        yield options


@pytest.fixture
def web(tmp_path):
    """A file server for `tmp_path`."""
    with servers.FileServer(tmp_path) as server:
        yield server


@pytest.fixture
def short_pauses(monkeypatch):
    """Pauses between retries are a share of the time-out."""
    monkeypatch.setenv("STREAMBATCH_TIMEOUT", "2")
