"""The static binary, in a root with no library and no other program. See scripts/test-static."""

import os
import random
import shutil
import socketserver
import stat
import struct
import subprocess
import threading
from pathlib import Path

import pytest

from rig import BINARY, Rig, wait_for
from rig.daemon import write_config
from rig.endpoint import Endpoint
from rig.ports import LOOPBACK

PROGRAM = "/bin/leasehold"
NAME = "servers.test"
NOBODY = 65532


class Answer(socketserver.BaseRequestHandler):
    """DNS, in which every name is the loopback's IPv4 address."""

    def handle(self):
        query, socket = self.request
        question = query[12 : query.index(b"\0", 12) + 5]
        is_for_ipv4 = question[-4:-2] == b"\0\1"
        head = query[:2] + struct.pack("!5H", 0x8180, 1, is_for_ipv4, 0, 0)
        record = struct.pack("!3HIH4B", 0xC00C, 1, 1, 60, 4, *map(int, LOOPBACK.split(".")))
        socket.sendto(head + question + record * is_for_ipv4, self.client_address)


@pytest.fixture
def name_server():
    # resolv.conf cannot give a port, so each run takes an address of its own on the loopback.
    address = f"127.53.{random.randrange(256)}.{random.randrange(1, 255)}"
    with socketserver.UDPServer((address, 53), Answer) as server:
        threading.Thread(target=server.serve_forever).start()
        yield address
        server.shutdown()


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "root"
    for folder in ("bin", "dev", "etc"):
        (root / folder).mkdir(parents=True)
    # Every container runtime gives these. A static binary draws its random ids from them.
    for device in ("/dev/random", "/dev/urandom"):
        os.mknod(f"{root}{device}", stat.S_IFCHR | 0o444, os.stat(device).st_rdev)
    shutil.copy(BINARY, f"{root}{PROGRAM}")
    return root


def inside(root):
    """The start of a command that runs in the root, as a user that it does not know."""
    return [shutil.which("chroot"), f"--userspec={NOBODY}:{NOBODY}", root, PROGRAM]


def run_a_job(rig: Rig, root: Path, handler=None):
    """A locked job, whose servers are given by name. By default its handler is the binary too."""
    handler = handler or {"kind": "exec", "command": [PROGRAM, "--version"]}
    config = rig.config(jobs={"work": {"queue": rig.queue, "write": "a", "handler": handler}})
    write_config(root / "leasehold.toml", config | by_name(amqp=rig.amqp.url, redis=rig.redis_url))
    log = rig.folder / "daemon.log"
    with (
        log.open("w") as file,
        subprocess.Popen([*inside(root), "run"], stderr=file, stdout=file, env={}) as daemon,
    ):
        try:
            wait_for("the daemon to start", lambda: "serving" in log.read_text() or daemon.poll())
            enqueue = ["enqueue", "work", "{}", "--wait", "--timeout=60s"]
            done = subprocess.run([*inside(root), *enqueue], env={}, capture_output=True, text=True)
        finally:
            daemon.terminate()
    assert (done.returncode, daemon.returncode) == (0, 0), done.stderr + log.read_text()


def by_name(**urls):
    return {server: {"url": url.replace(LOOPBACK, NAME)} for server, url in urls.items()}


def test_it_finds_its_servers_in_the_hosts_file(rig, root):
    (root / "etc/hosts").write_text(f"{LOOPBACK} {NAME}\n")
    run_a_job(rig, root)


def test_it_calls_an_endpoint_by_name(rig, root):
    (root / "etc/hosts").write_text(f"{LOOPBACK} {NAME}\n")
    with Endpoint() as endpoint:
        run_a_job(rig, root, {"kind": "http", "url": endpoint.url.replace(LOOPBACK, NAME)})
    assert [request.body for request in endpoint.requests] == [b"{}"]


def test_it_finds_its_servers_through_dns(rig, root, name_server):
    (root / "etc/resolv.conf").write_text(f"nameserver {name_server}\n")
    run_a_job(rig, root)


def test_it_loads_no_module_that_the_image_names(rig, root, name_server):
    (root / "etc/resolv.conf").write_text(f"nameserver {name_server}\n")
    (root / "etc/nsswitch.conf").write_text("hosts: myhostname\n")
    run_a_job(rig, root)
