"""Sentry's integration, with a transport that writes to a file."""

import json

import sentry_sdk
from sentry_sdk.integrations.dramatiq import DramatiqIntegration
from sentry_sdk.transport import Transport

from compared.witness import record


class FileTransport(Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type in ("event", "span"):
                record(f"sentry {item.type}", payload=json.loads(item.get_bytes()))


def set_up():
    sentry_sdk.init(
        transport=FileTransport(),
        integrations=[DramatiqIntegration()],
        auto_enabling_integrations=False,
        traces_sample_rate=1.0,
        release="compared",
    )
