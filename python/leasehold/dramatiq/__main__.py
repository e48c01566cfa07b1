import argparse
import importlib
import logging
import sys

from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.cli import import_broker

from leasehold._channel import Channel
from leasehold._starter import FORMATS, render
from leasehold.dramatiq._starter import starter
from leasehold.dramatiq._worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m leasehold.dramatiq",
        description="Runs Dramatiq actors as a `process` handler of leasehold.",
    )
    parser.add_argument("broker", help="the module that sets the broker, as for `dramatiq`")
    parser.add_argument("modules", nargs="*", help="further modules with actors")
    parser.add_argument("-t", "--threads", type=int, default=1, help="the handler's in_flight")
    parser.add_argument("-l", "--loglevel", default="WARNING", help="of Python's logging")
    parser.add_argument("--print-config", choices=FORMATS, help="for `leasehold init`")
    parser.add_argument("--python", default="python3", help="the program that the config names")
    arguments = parser.parse_args()

    # Before the actors are imported, as that may print.
    channel = Channel()
    logging.basicConfig(level=arguments.loglevel.upper())
    _, broker = import_broker(arguments.broker)  # type: ignore[no-untyped-call]
    if not isinstance(broker, RabbitmqBroker):
        sys.exit(f"the broker is a {type(broker).__name__}, and leasehold needs RabbitMQ")
    if not arguments.print_config:
        broker.emit_after("process_boot")
    for module in arguments.modules:
        importlib.import_module(module)

    if arguments.print_config:
        command = [arguments.python, "-m", "leasehold.dramatiq", arguments.broker]
        channel.send(render(starter(broker, command + arguments.modules), arguments.print_config))
    else:
        Worker(broker, channel).run(arguments.threads)


if __name__ == "__main__":
    main()
