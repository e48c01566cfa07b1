"""The binary of the last release, which scripts/test-upgrade builds."""

import os
from pathlib import Path

import pytest


@pytest.fixture
def release() -> Path:
    if "LEASEHOLD_RELEASED_BIN" not in os.environ:
        pytest.fail("LEASEHOLD_RELEASED_BIN is not set: use scripts/test-upgrade", pytrace=False)
    return Path(os.environ["LEASEHOLD_RELEASED_BIN"])
