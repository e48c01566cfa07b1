"""Tells `async def` functions from plain ones, without importing asyncio."""

import inspect
from collections.abc import Callable
from typing import Any


def is_async(function: Callable[..., Any]) -> bool:
    """Whether a call only makes a coroutine, and so cannot block."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


def is_or_wraps_async(function: Callable[..., Any]) -> bool:
    """This is also true of an `async def` below a decorator whose own wrapper is plain."""
    return is_async(inspect.unwrap(function, stop=is_async))
