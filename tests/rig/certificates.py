"""Certificates for servers on loopback, and for their clients."""

import subprocess
from pathlib import Path

from rig.ports import LOOPBACK


def issue(folder: Path, name: str, *options: str | Path) -> None:
    request = f"req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name}".split()
    files = ["-out", f"{name}.pem", "-keyout", f"{name}.key"]
    subprocess.run(
        ["openssl", *request, *files, *options], cwd=folder, check=True, capture_output=True
    )


def issue_all(folder: Path) -> None:
    """Writes NAME.pem and NAME.key for ca, server and client, and for an unrelated other-ca."""
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]
    issue(folder, "ca")
    issue(folder, "other-ca")
    issue(folder, "server", *signed, "-addext", f"subjectAltName=IP:{LOOPBACK}")
    issue(folder, "client", *signed)
