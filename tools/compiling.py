"""What `secateur compile` and `secateur recover` do around their library calls."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..api import compile, frontier, settings_of
from ..compiler.candidates import Candidate
from ..compiler.errors import GateError, InputError
from ..compiler.goal import Goal
from ..compiler.plan import tensors_path
from ..compiler.recovery import CHECKPOINT_NAME, Recovery
from ..compiler.samples import TRAINING_SAMPLES
from .data.reading import read_data
from .data.request import Request
from .models import Loaded, load_named
from .options import DATA_NAMES
from .saving import Answer, check_output, check_page, saved, write_page
from .summary import frontier_text
from .text import printable


def _request(loaded: Loaded, options: dict[str, Any]) -> Request:
    """Takes the options about data out of `options`."""
    own = {name: options.pop(name) for name in DATA_NAMES}
    return Request(loaded, options["input_shapes"], options["seed"], **own)


def _named(output: Path, middle: str, suffix: str) -> Path:
    stem = output.stem if output.suffix.lower() == ".onnx" else output.absolute().name
    return output.parent / f"{stem}{middle}{suffix}"


def _outputs(output: Path, speedups: Sequence[float]) -> list[Path]:
    suffix = output.suffix if output.suffix.lower() == ".onnx" else ""
    return [_named(output, f"-{x:g}x", suffix) for x in speedups] if len(speedups) > 1 else [output]


def _class_number(name: str, request: Request) -> int:
    name = name.casefold()
    if name not in request.classes and not name.isdecimal():
        known = ", ".join(list(request.classes)[:10]) or "numbered"
        raise InputError(f"the data has no class '{name}'; its classes are {known}")
    return request.classes[name] if name in request.classes else int(name)


def _keep_candidates(candidates: Sequence[Candidate], output: Path) -> str:
    folder = _named(output, "", ".candidates")
    for candidate in candidates:
        candidate.save(folder)
    return f"\nThe candidates' plans and manifests are in {folder}" if candidates else ""


def run_compile(
    model: str,
    output: Path,
    speedups: list[float],
    latency_ms: float | None,
    ratio: float | None,
    min_recall: dict[str, float],
    data: Path | None,
    test_data: Path | None,
    html: Path | None,
    force: bool,
    **options: Any,
) -> Answer:
    speedups, recalls = sorted(set(speedups)), dict(enumerate(min_recall.values()))
    names = ("align", "criterion", "dtype", "max_drop", "quantize", "recover", "sparsity")
    settings = settings_of(min_recall=recalls, **{name: options[name] for name in names})
    for goal in [Goal(x, latency_ms, ratio) for x in speedups] or [Goal(None, latency_ms, ratio)]:
        settings.settled(goal, data is not None)
    loaded, outputs = load_named(model), _outputs(output, speedups)
    inputs = loaded.model, data, test_data, options["lut"]
    for path in outputs:
        check_output(path, force, *inputs)
    check_page(html, force, *inputs)
    for suffix, is_written in ((".candidates", settings.limits), (".recovery", settings.recovery)):
        if is_written:
            _check_folder(_named(output, "", suffix))

    request, checkpoints = _request(loaded, options), _named(output, "", ".recovery")
    options["data"] = data and read_data(data, request, settings.demand.samples)
    options["test_data"] = test_data and read_data(test_data, request, TRAINING_SAMPLES)
    options["min_recall"] = {_class_number(name, request): r for name, r in min_recall.items()}
    options["recover"] = settings.recovery and replace(settings.recovery, checkpoints=checkpoints)
    given = loaded.model, loaded.example_for(options["data"], options["input_shapes"])
    options["progress"] = True
    try:
        if len(speedups) > 1:
            results = frontier(*given, speedups=speedups, **options)
        else:
            speedup = max(speedups, default=None)
            results = [
                compile(*given, speedup=speedup, latency_ms=latency_ms, ratio=ratio, **options)
            ]
    except GateError as error:
        raise GateError(f"{error}{_keep_candidates(error.candidates, output)}") from error

    answers = [saved(result, path, force) for result, path in zip(results, outputs, strict=True)]
    report, text = answers[0]
    if len(results) > 1:
        report = {"version": 1, "frontier": [report for report, _ in answers]}
        text = frontier_text([result.report for result in results], outputs)
    text += printable(_keep_candidates([c for r in results for c in r.candidates], output))
    if html:
        from .page import compile_page

        write_page(html, compile_page(model, results), force)
    if settings.recovery:
        _clear(checkpoints)
    return report, text


def _clear(folder: Path) -> None:
    """Of checkpoints; the folder goes only if it holds nothing else."""
    with suppress(OSError):
        for path in folder.glob(CHECKPOINT_NAME.format("*")):
            path.unlink()
        folder.rmdir()


def _check_folder(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"cannot write to the folder {path}: it is a file")


def run_recover(
    student: str,
    teachers: Sequence[str],
    output: Path,
    data: Path | None,
    force: bool,
    **options: Any,
) -> Answer:
    if data is None:
        raise InputError("recovery needs samples: pass --data")
    models = [load_named(name) for name in teachers]
    is_plan = student.lower().endswith(".json")
    loaded = models[0] if is_plan else load_named(student)
    plan_files = [Path(student), tensors_path(Path(student))] if is_plan else []
    check_output(output, force, loaded.model, data, *plan_files, *(own.model for own in models))
    request, checkpoints = _request(loaded, options), _named(output, "", ".recovery")
    _check_folder(checkpoints)
    options = {name: value for name, value in options.items() if value is not None}
    Recovery(**{name: value for name, value in options.items() if name in vars(Recovery())})
    batches = read_data(data, request, TRAINING_SAMPLES)

    from ..training import is_first_process, recover

    result = recover(
        student if is_plan else loaded.model,
        [own.model for own in models],
        batches,
        loaded.example_for(batches, options["input_shapes"]),
        checkpoints=checkpoints,
        progress=True,
        **options,
    )
    if not is_first_process():
        return None, ""
    answer = saved(result, output, force)
    _clear(checkpoints)
    return answer
