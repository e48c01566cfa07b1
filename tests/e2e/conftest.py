"""One broker for all tests that administer it. They are in the xdist group "managed"."""

from collections.abc import Callable, Iterator

import pytest

from rig import Amqp, Rig
from rig.vhost import ManagedRabbitMQ, Vhost


@pytest.fixture(scope="session")
def managed_broker(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ManagedRabbitMQ]:
    with ManagedRabbitMQ(tmp_path_factory.mktemp("rabbitmq")) as broker:
        yield broker


@pytest.fixture
def vhost(rig: Rig, managed_broker: ManagedRabbitMQ) -> Vhost:
    """Moves the test to a vhost of its own."""
    vhost = Vhost(managed_broker, rig.namespace)
    rig.cleanup.callback(vhost.delete)
    rig.amqp = Amqp(vhost.url)
    rig.cleanup.callback(rig.amqp.close)
    return vhost


@pytest.fixture
def limit_message_size(vhost: Vhost) -> Iterator[Callable[[int], str]]:
    """Sets `max_message_size` for the channels that are opened from then on."""

    def limit(size: int) -> str:
        put = f"persistent_term:put(max_message_size, {size})"
        return vhost.broker.ctl(
            "eval", f"{put}, application:set_env(rabbit, max_message_size, {size})."
        )

    yield limit
    limit(16 << 20)


@pytest.fixture
def set_alarm(vhost: Vhost) -> Iterator[Callable[[bool], str]]:
    def set_to(is_on: bool) -> str:
        watermark = ["absolute", "1"] if is_on else ["0.6"]
        return vhost.broker.ctl("set_vm_memory_high_watermark", *watermark)

    yield set_to
    set_to(False)
