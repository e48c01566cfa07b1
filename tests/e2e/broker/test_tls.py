"""TLS and passwords, against servers that demand both."""

from pathlib import Path

import pytest

from rig import Rig
from rig.certificates import issue_all
from rig.ports import LOOPBACK, free_port
from rig.servers import RabbitMQ

pytestmark = pytest.mark.xdist_group("tls")

AWKWARD = "p@ss:/w?rd#%2f é"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("certificates")
    issue_all(folder)
    return folder


@pytest.fixture(scope="module")
def broker(certificates: Path):
    """The server, and its URL for TLS."""
    address = f"{LOOPBACK}:{free_port()}"
    config = {
        "listeners.ssl.default": address,
        "ssl_options.cacertfile": certificates / "ca.pem",
        "ssl_options.certfile": certificates / "server.pem",
        "ssl_options.keyfile": certificates / "server.key",
        "ssl_options.verify": "verify_peer",
        "ssl_options.fail_if_no_peer_cert": "true",
    }
    with RabbitMQ(certificates / "rabbitmq", config) as server:
        server.ctl("add_user", "app", AWKWARD)
        server.ctl("set_permissions", "app", ".*", ".*", ".*")
        yield server, f"amqps://app@{address}/"


def secured(rig: Rig, certificates: Path, broker, **tls: str | None):
    server, amqps = broker
    rig.use_rabbitmq(server)
    port = free_port()
    rig.private_redis(
        f"tls-port {port}\ntls-ca-cert-file {certificates}/ca.pem\n"
        f"tls-cert-file {certificates}/server.pem\ntls-key-file {certificates}/server.key"
    )
    rig.redis.execute_command("ACL", "SETUSER", "app", "on", f">{AWKWARD}", "~*", "&*", "+@all")
    names = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key", **tls}
    files = {key: str(certificates / name) for key, name in names.items() if name}
    password = rig.folder / "password"
    password.write_text(AWKWARD + "\n")
    login = {"tls": files, "password_file": str(password)}
    return rig.config(
        amqp={"url": amqps, **login},
        redis={"url": f"rediss://app@{LOOPBACK}:{port}", **login},
        jobs={"work": rig.job(write=["a"])},
    )


def test_jobs_run_over_tls_with_a_private_ca_and_client_certificates(rig, certificates, broker):
    rig.start(secured(rig, certificates, broker))
    rig.cli("enqueue", "work", '{"add": 2}', "--wait")
    assert rig.cli_json("state", "get", "a") == [2]


@pytest.mark.parametrize("tls", [{"ca_file": "other-ca.pem"}, {"cert_file": "", "key_file": ""}])
def test_an_unknown_server_and_an_unknown_client_are_refused(rig, certificates, broker, tls):
    secured(rig, certificates, broker, **tls)
    assert "cannot connect to RabbitMQ" in rig.cli("enqueue", "work", "{}", expect=1).stderr
    assert "Redis is not available" in rig.cli("state", "get", "a", expect=1).stderr


def test_a_password_file_is_read_again_for_each_connection(rig, certificates, broker):
    config = secured(rig, certificates, broker)
    (rig.folder / "password").write_text("last-month")
    daemon = rig.start(config, ready=False)
    daemon.wait_log("cannot connect to RabbitMQ")
    daemon.wait_log("Redis is not available")

    (rig.folder / "password").write_text(AWKWARD + "\r\n")

    daemon.wait_ready()
    assert "last-month" not in daemon.output()
    assert "p@ss" not in daemon.output()
