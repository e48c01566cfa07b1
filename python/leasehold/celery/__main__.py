import importlib

from leasehold._channel import Channel
from leasehold._starter import render
from leasehold.celery._options import GREEN_POOLS, parse_options
from leasehold.celery._stacks import use_context_stacks


def main() -> None:
    options = parse_options()
    is_green = options.pool in GREEN_POOLS and not options.print_config
    # These steps come before Celery and the app are imported, which take what they have replaced.
    if is_green:
        importlib.import_module("celery").maybe_patch_concurrency(["--pool", options.pool])
    use_context_stacks()
    channel = Channel(is_cooperative=is_green)

    from celery.app.utils import find_app

    app = find_app(options.app)
    if options.print_config:
        from leasehold.celery._starter import starter

        channel.send(render(starter(app, options), options.print_config, "celery.md"))
    else:
        from leasehold.celery._worker import work

        work(app, options, channel)


if __name__ == "__main__":
    main()
