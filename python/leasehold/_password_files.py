"""Keeps the app's passwords out of the config that `leasehold init` writes, which people commit."""

import itertools
import os
import sys
from pathlib import Path

FOLDER = Path(".leasehold")


def save_password(server: str, password: str) -> str:
    """Gives the path of a file with the password, which only its owner reads and Git ignores."""
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    (FOLDER / ".gitignore").write_text("*\n")
    content = f"{password}\n".encode()
    # Another config in this directory may rely on a file that has another password.
    numbered = (FOLDER / f"{server}-password-{number}" for number in itertools.count(2))
    paths = itertools.chain([FOLDER / f"{server}-password"], numbered)
    path = next(path for path in paths if not path.exists() or path.read_bytes() == content)
    if not path.exists():
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
        print(f"Wrote {path}", file=sys.stderr)
    return str(path)
