import importlib
import signal
import sys

from dramatiq import Retry
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.cli import import_broker

from leasehold._channel import Channel
from leasehold._outcomes import RunAgain
from leasehold._starter import render
from leasehold.dramatiq._forks import running_forks
from leasehold.dramatiq._options import parse_options, set_up_process
from leasehold.dramatiq._starter import starter
from leasehold.dramatiq._worker import Worker


def main() -> None:
    options = parse_options(sys.argv[1:])
    # This precedes the import of the actors, as that may print.
    channel = Channel()
    set_up_process(options)
    # Neither Dramatiq's log nor Sentry reports its `Retry` as an error.
    RunAgain.inherit_from(Retry)
    _, broker = import_broker(options.broker)  # type: ignore[no-untyped-call]
    if not isinstance(broker, RabbitmqBroker):
        sys.exit(f"the broker is a {type(broker).__name__}, and leasehold needs RabbitMQ")
    if not options.print_config:
        broker.emit_after("process_boot")
    for module in options.modules:
        importlib.import_module(module)

    if options.print_config:
        command = [options.python, "-m", "leasehold.dramatiq", options.broker, *options.modules]
        channel.send(render(starter(broker, command), options.print_config, "dramatiq.md"))
        return
    worker = Worker(broker, channel, options.threads)
    worker.start()
    with running_forks(broker, options):
        worker.join()
    # A child that is stopped for its job gets TERM as its stdin closes, which would end the hooks.
    signal.signal(signal.SIGTERM, lambda *_: None)
    worker.stop()
    broker.close()


if __name__ == "__main__":
    main()
