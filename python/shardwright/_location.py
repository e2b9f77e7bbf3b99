"""The user's file and line: the first frame outside this package."""

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

from shardwright import _core

_PACKAGE = __file__.rpartition(os.sep)[0] + os.sep

P = ParamSpec("P")
R = TypeVar("R")


def _users_frame() -> tuple[FrameType, int]:
    """The frame, and its level if the caller's is 1."""
    frame, level = sys._getframe(1), 1
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    return frame, level


def here() -> _core.Location:
    frame, _ = _users_frame()
    file = frame.f_code.co_filename.encode(errors="backslashreplace")
    return _core.Location(file, frame.f_lineno or 0)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_users_frame()[1])


def located(function: Callable[P, R]) -> Callable[P, R]:
    """Begins a TypeError or a ValueError with the user's file and line, unless it has some."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError) and not re.match(r".*:\d+: ", str(error)):
                frame, _ = _users_frame()
                file = frame.f_code.co_filename.rpartition(os.sep)[2]
                error.args = (f"{file}:{frame.f_lineno}: {error}",)
            raise

    return wrapper
