import numpy as np
import pytest
from samples import write_tokens


@pytest.fixture(scope="session")
def lengths():
    return np.random.default_rng(0).integers(0, 61, 400)


@pytest.fixture(scope="session")
def data(tmp_path_factory, lengths):
    return write_tokens(tmp_path_factory.mktemp("tokens") / "data", lengths)
