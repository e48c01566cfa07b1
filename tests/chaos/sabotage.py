"""Builds with a safeguard removed, to show that the checker notices.

The daemon's Lua stands in its binary as plain text, so a copy with as many bytes replaced is such
a build.
"""

# By safeguard: text from src/store/lua/, and what replaces it.
SABOTAGES = {
    "lease": (
        "local request = load(operation.owner)\n"
        "  if not request or request.token ~= operation.token or not is_holding(request) then",
        'local request = load(operation.owner) or {writes={}, reads={}, owner=""}\n  if false then',
    ),
    "duplicates": (
        'local record = request.record and redis.call("GET", record_key(request.record))',
        "local record = false",
    ),
}


def sabotaged(binary: bytes, safeguard: str) -> bytes:
    check, stub = (text.encode() for text in SABOTAGES[safeguard])
    if check not in binary:
        raise LookupError(f"the binary lacks this Lua; update {__file__}:\n{check.decode()}")
    return binary.replace(check, stub.ljust(len(check)))
