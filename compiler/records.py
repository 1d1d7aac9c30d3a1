"""The base of the stored JSON formats."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import InputError


class Record(BaseModel):
    """Part of a stored file."""

    model_config = ConfigDict(frozen=True, extra="forbid")


R = TypeVar("R", bound=Record)


def read_record(kind: type[R], path: Path, what: str) -> R:
    try:
        return kind.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not a {what}: it is not UTF-8 text") from error
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "contents"
        message = f"{path} is not a {what} that this release reads ({place}: {fault['msg']})"
        raise InputError(message) from error
