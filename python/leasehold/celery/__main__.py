import argparse

from celery.app.utils import find_app

from leasehold._channel import Channel
from leasehold._starter import FORMATS, render
from leasehold.celery._starter import starter
from leasehold.celery._worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m leasehold.celery",
        description="Runs a Celery app's tasks as a `process` handler of leasehold.",
    )
    parser.add_argument("app", help="the app, as for `celery --app`")
    parser.add_argument("-l", "--loglevel", default="WARNING", help="as for `celery worker`")
    parser.add_argument("--print-config", choices=FORMATS, help="for `leasehold init`")
    parser.add_argument("--python", default="python3", help="the program that the config names")
    arguments = parser.parse_args()

    # Before the app is imported, as that may print.
    channel = Channel()
    app = find_app(arguments.app)
    if arguments.print_config:
        command = [arguments.python, "-m", "leasehold.celery", arguments.app]
        channel.send(render(starter(app, command), arguments.print_config))
    else:
        Worker(app, channel, arguments.loglevel.upper()).run()


if __name__ == "__main__":
    main()
