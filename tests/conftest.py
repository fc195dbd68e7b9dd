import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data_directory() -> Path:
    """The directory of public datasets; skips the test if REFINECAP_TEST_DATA is unset."""
    directory = os.environ.get("REFINECAP_TEST_DATA")
    if not directory:
        pytest.skip("REFINECAP_TEST_DATA is not set")
    return Path(directory)
