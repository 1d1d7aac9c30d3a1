"""The errors that callers are meant to catch, and keeping other libraries' noise from them."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any


class SecateurError(Exception):
    """Base of every error that Secateur raises on purpose."""

    exit_status = 1


class InputError(SecateurError, ValueError):
    """A model, file or option cannot be used; the message names the cause."""

    exit_status = 2


class GoalError(SecateurError):
    """The goal cannot be met; the message states the best reachable figure."""


class GateError(GoalError):
    """No model passes the quality gates. `candidates` holds those that were tried."""

    def __init__(self, message: str, candidates: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


class ParityError(SecateurError):
    """The compact model differs from its reference, so nothing was emitted."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


@contextmanager
def quietly() -> Iterator[None]:
    level, handlers = logging.root.manager.disable, list(logging.root.handlers)
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers  # `logging.warning` installs one
