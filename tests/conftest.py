import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before any client is imported: no metadata look-ups, no telemetry, no real credentials, no user's cache.
_HOME = tempfile.TemporaryDirectory(prefix="streambatch-tests-")
for _name in [name for name in os.environ if name.startswith("AWS_CONTAINER_") or name == "AWS_PROFILE"]:
    del os.environ[_name]
for _name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(_name, None)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    FSSPEC_CONFIG_DIR=_HOME.name,
    XDG_CACHE_HOME=_HOME.name,
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    OMP_NUM_THREADS="1",
)

pytest_plugins = ["support.fixtures"]

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def public_data():
    """Public sample files, which are kept beside the repository rather than in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public sample files are not beside the repository")
    return folder
