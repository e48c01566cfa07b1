"""Dramatiq's own lists, read from the installed version so that they grow with it."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import dramatiq
from dramatiq.cli import make_argument_parser

_FOLDER = Path(dramatiq.__file__).parent
# leasehold takes only RabbitMQ as the broker.
_FILES = set(_FOLDER.rglob("*.py")) - {_FOLDER / "brokers/redis.py"}
SOURCE = "\n".join(file.read_text() for file in _FILES)


def _classes_below(base):
    for module in pkgutil.iter_modules(dramatiq.middleware.__path__, "dramatiq.middleware."):
        # Importing this one would leave a folder behind, and it has no options.
        if not module.name.endswith(".prometheus"):
            importlib.import_module(module.name)
    found, unseen = set(), [base]
    while unseen:
        below = unseen.pop().__subclasses__()
        found.update(each for each in below if each.__module__.startswith("dramatiq."))
        unseen += below
    return sorted(found, key=lambda each: each.__name__)


HOOKS = [name for name in vars(dramatiq.Middleware) if name.startswith(("before_", "after_"))]
MIDDLEWARE = sorted(re.findall(r"^class ([A-Z]\w+)\(Middleware\)", SOURCE, re.MULTILINE))
ERRORS = [f"{each.__module__}:{each.__name__}" for each in _classes_below(BaseException)]
FIELDS = [field.name for field in dataclasses.fields(dramatiq.Message)]

_OF_MIDDLEWARE = {
    option
    for each in _classes_below(dramatiq.Middleware)
    for option in each.__new__(each).actor_options
}
_OF_THE_DECORATOR = set(inspect.signature(dramatiq.actor).parameters) - {"fn", "options"}
ACTOR_OPTIONS = sorted(_OF_MIDDLEWARE | _OF_THE_DECORATOR)
# Dramatiq keeps no list of the options that only a message can have.
_IN_THE_SOURCE = set(re.findall(r'\.options(?:\.get\(|\.setdefault\(|\[)"(\w+)"', SOURCE))
MESSAGE_OPTIONS = sorted(_OF_MIDDLEWARE | _IN_THE_SOURCE)

# Each long option of the command, with all its spellings.
FLAGS = {
    max(action.option_strings, key=len): action.option_strings
    for action in make_argument_parser()._actions
    if action.option_strings
}
