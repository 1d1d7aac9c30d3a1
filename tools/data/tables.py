"""Reads the texts and labels of a .txt, .csv, .tsv or .jsonl file."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterator, Sequence
from io import StringIO
from pathlib import Path

from ...compiler.errors import InputError

TEXT_NAMES = ("text", "sentence", "content", "review", "document", "prompt")
PAIR_NAMES = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "context"))
LABEL_NAMES = ("label", "labels", "class", "target")
LONGEST_CELL = 2**24

Record = dict[str, str]


def _decoded(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a mark
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text; save it as UTF-8 (in Excel: CSV UTF-8)"
        ) from error


def _from_json(path: Path, lines: Sequence[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        try:
            parsed = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {number} of {path} is not JSON: {error}") from error
        fields = parsed if isinstance(parsed, dict) else {"text": parsed}
        yield {
            _key(key): "" if cell is None else str(cell).strip()
            for key, cell in fields.items()
            if not isinstance(cell, list | dict)
        }


def _key(name: str) -> str:
    return name.strip().casefold()


def _from_table(path: Path, lines: list[str], wanted: set[str]) -> Iterator[Record]:
    """The header is the fullest early line that names a text column, which passes over titles."""
    headers = (
        (at, mark)
        for at, line in enumerate(lines[:20])
        for mark in sorted("\t,;|", key=line.count, reverse=True)[:1]
        if wanted & {_key(cell.strip('"\r\n ')) for cell in line.split(mark)}
    )

    def cells_in(header: tuple[int, str]) -> int:
        return sum(bool(cell.strip()) for cell in lines[header[0]].split(header[1]))

    start, mark = max(headers, key=cells_in, default=(0, max("\t,;", key=lines[0].count)))
    is_plain = path.suffix.lower() == ".tsv" and not _is_quoted(lines[start:])
    csv.field_size_limit(LONGEST_CELL)
    rows = csv.reader(
        lines[start:],
        delimiter=mark,
        quotechar=None if is_plain else '"',
        skipinitialspace=True,
        strict=True,
    )
    try:
        header = [_key(name) for name in next(rows)]
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            record = {name: cell.strip() for name, cell in zip(header, cells, strict=False) if name}
            if [_key(cell) for cell in cells] != header:
                yield record
    except csv.Error as error:
        raise InputError(f"cannot read line {start + rows.line_num} of {path}: {error}") from error


def _is_quoted(lines: list[str]) -> bool:
    """Spreadsheets quote cells in a TSV file, while data sets leave quotation marks as they are."""
    try:
        return (
            len({len(row) for row in csv.reader(lines, "excel-tab", strict=True) if any(row)}) == 1
        )
    except csv.Error:
        return False


def read_table(
    path: Path, text_columns: Sequence[str], label_column: str | None
) -> tuple[list[tuple[str, ...]], list[str] | None]:
    """Each sample's text, or pair of texts, and its label if the file has labels."""
    lines, suffix = StringIO(_decoded(path), newline=None).readlines(), path.suffix.lower()
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} holds no samples")
    if suffix == ".txt":
        return [(line.strip(),) for line in lines if line.strip()], None
    asked = tuple(map(_key, text_columns))
    choices = [asked] if asked else [*PAIR_NAMES, *((name,) for name in TEXT_NAMES)]
    wanted = {choice[0] for choice in choices}
    records = list(
        _from_json(path, lines) if suffix == ".jsonl" else _from_table(path, lines, wanted)
    )
    names = list(dict.fromkeys(name for record in records for name in record))
    if not names:
        raise InputError(f"{path} holds no samples")
    columns = next((choice for choice in choices if set(choice) <= set(names)), None)
    label = next(
        (n for n in ([_key(label_column)] if label_column else LABEL_NAMES) if n in names), None
    )
    if columns is None or (label_column and label is None):
        option = "--text-column" if columns is None else "--label-column"
        listed = ", ".join(repr(name[:30]) for name in names[:12])
        raise InputError(f"name a column of {path} with {option}; it has {listed}")
    records = [record for record in records if all(record.get(name) for name in columns)]
    if not records:
        raise InputError(f"{path} holds no samples")
    labels = [record.get(label, "") for record in records] if label else []
    if any(labels) and not all(labels):
        text = records[labels.index("")][columns[0]]
        raise InputError(f"in {path}, the text {text[:40]!r} has no {label}")
    return [tuple(record[name] for name in columns) for record in records], labels if any(
        labels
    ) else None
