"""Looking at processes that a daemon started."""

import os


def process_exists(pid: int) -> bool:
    """True until it has been reaped."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
