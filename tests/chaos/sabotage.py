"""Builds with a safeguard removed, to show that the checker notices.

The daemon's Lua stands in its binary as plain text, so a copy with as many bytes replaced is such
a build.
"""

from pathlib import Path

from rig import BINARY

# By safeguard: text from the Lua in src/store/, and what replaces it. The uncontended path leaves
# whatever fails its own checks to these.
SABOTAGES = {
    "lease": (
        "local request = requests.load(operation.owner)\n  local own = request"
        " and request.token == operation.token and locks.is_holding(request)\n  if not own then",
        "local request = requests.load(operation.owner)"
        ' or {writes={}, reads={}, owner=""}\n  local own\n  if false then',
    ),
    "duplicates": (
        "local record = request.record and records.find(request.record)",
        "local record = false",
    ),
    "receipts": (
        'local text = request.lineage and import("receipts").find(request.lineage)',
        "local text = false",
    ),
    # With --ordered: a sequencer no longer waits for the one before it to leave the broker.
    "successor": ("if operation.others ~= 0 or", "if not operation.others or"),
}


def sabotaged(binary: bytes, safeguard: str) -> bytes:
    check, stub = (text.encode() for text in SABOTAGES[safeguard])
    if check not in binary:
        raise LookupError(f"the binary lacks this Lua; update {__file__}:\n{check.decode()}")
    return binary.replace(check, stub.ljust(len(check)))


def copy_binary(folder: Path, sabotage: str | None) -> Path:
    """A copy, so that a build during the run changes nothing."""
    binary, original = folder / "leasehold", BINARY.read_bytes()
    binary.write_bytes(sabotaged(original, sabotage) if sabotage else original)
    binary.chmod(0o755)
    return binary
