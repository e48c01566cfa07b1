"""Free loopback ports."""

import random
import socket

LOOPBACK = "127.0.0.1"

# Below the ephemeral range, so that no outgoing connection takes the port of a stopped server.
_CANDIDATES = range(16_000, 25_000)
_claims: list[socket.socket] = []


def free_port() -> int:
    """A TCP port that nothing listens on, and that no other running test process is given."""
    while True:
        port = random.SystemRandom().choice(_CANDIDATES)
        # Holding the UDP port of the same number is the claim that other processes see.
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, port))
            with socket.socket() as probe:
                probe.bind((LOOPBACK, port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim)
        return port


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
