"""What the black-box tests stand on: real servers, the built binary, and a scriptable handler."""

from rig.amqp import Amqp, Message
from rig.daemon import BINARY, EXAMPLES, ROOT, Config, Daemon
from rig.handler import Handler, Run
from rig.ports import free_port
from rig.processes import process_exists
from rig.proxy import Proxy
from rig.rig import Rig
from rig.servers import RabbitMQ, Redis
from rig.waiting import holds_for, wait_for, wait_for_count

__all__ = [
    "BINARY",
    "EXAMPLES",
    "ROOT",
    "Amqp",
    "Config",
    "Daemon",
    "Handler",
    "Message",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "Rig",
    "Run",
    "free_port",
    "holds_for",
    "process_exists",
    "wait_for",
    "wait_for_count",
]
