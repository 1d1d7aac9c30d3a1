"""The errors that callers are meant to catch."""


class SecateurError(Exception):
    """Base of every error that Secateur raises on purpose."""

    exit_status = 1


class InputError(SecateurError, ValueError):
    """A model, file or option cannot be used; the message names the cause."""

    exit_status = 2


class GoalError(SecateurError):
    """The goal cannot be met; the message states the best reachable figure."""


class ParityError(SecateurError):
    """The compact model differs from its reference, so nothing was emitted."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
