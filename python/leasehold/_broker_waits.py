"""How a framework's handler waits for a broker that it cannot reach, in seconds."""

PAUSE = 2.0
"""The time between two tries."""

SEND_PATIENCE = 120.0
"""How long a job tries to send a message. A restart of the broker should fit into it."""
