"""What runs on this machine, beside the cluster: the load, the record of runs, and Prometheus."""

import json
import socketserver
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import urlopen

from cluster import CHART

from rig import Amqp, bank
from rig.ports import LOOPBACK
from rig.servers import Server

TRANSFERS_PER_SECOND = 20


class Record(socketserver.ThreadingTCPServer):
    """The lines that witness.py sends."""

    request_queue_size = 128

    def __init__(self, host: str) -> None:
        self.lines: list[dict[str, Any]] = []
        lines = self.lines

        class Note(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                if line := self.rfile.readline():
                    lines.append(json.loads(line))

        super().__init__((host, 0), Note)
        self.address = f"{host}:{self.server_address[1]}"

    def of(self, job_id: str) -> list[dict[str, Any]]:
        return [line for line in self.lines if line["id"] == job_id]


@contextmanager
def steady_load(amqp_url: str, queue: str, sent: list[bank.Transfer]) -> Iterator[None]:
    """Publishes transfers throughout the block, and adds them to `sent`."""
    stop = threading.Event()

    def publish() -> None:
        with closing(Amqp(amqp_url)) as amqp:
            while not stop.wait(0.5):
                batch = bank.transfers(TRANSFERS_PER_SECOND // 2, seed=len(sent))
                amqp.publish_all(queue, batch)
                sent.extend(batch)

    with ThreadPoolExecutor() as pool:
        publisher = pool.submit(publish)
        try:
            yield
        finally:
            stop.set()
        publisher.result()


class Prometheus(Server):
    def __init__(self, folder: Path, targets: list[str]) -> None:
        super().__init__(folder)
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(CHART / "files" / "alerts.yaml")],
            "scrape_configs": [{"job_name": "leasehold", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))

    def command(self) -> list[str]:
        return [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={LOOPBACK}:{self.port}",
        ]

    def is_ready(self) -> bool:
        return "Server is ready" in self.log.read_text()

    def query(self, expression: str) -> list[float]:
        url = f"http://{LOOPBACK}:{self.port}/api/v1/query?{urlencode({'query': expression})}"
        with urlopen(url) as response:
            return [float(each["value"][1]) for each in json.load(response)["data"]["result"]]
