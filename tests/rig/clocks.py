"""Giving a server or a replica another time of day, through libfaketime."""

import subprocess
import sys

import pytest


def faketime_environment() -> dict[str, str]:
    """A program with these variables takes its time from `FAKETIME`, or from a file."""
    if sys.platform != "linux":
        pytest.skip("libfaketime is loaded through LD_PRELOAD")
    command = ["faketime", "-m", "-f", "+0", "printenv", "LD_PRELOAD"]
    return {
        "LD_PRELOAD": subprocess.check_output(command, text=True).strip(),
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
    }
