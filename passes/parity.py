"""Checks the emitted model, in its real runtime, against the source with the cut as a mask."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from ..compiler.cut import Cut, Weights
from ..compiler.errors import InputError, ParityError, first_line
from ..compiler.execute.executor import Executor, to_tensor
from ..compiler.graph import Array, Feeds, Graph, Value
from ..compiler.protocols import Emitted
from ..compiler.report import Parity
from ..compiler.samples import with_noise
from ..compiler.tolerance import relative_error, tolerance
from .job import Job


def check_executor(job: Job) -> None:
    """Statistics are worthless if the executor misreads the source, so find that out first."""
    if job.samples is not None:
        compare(job.baseline, Cut(job.analysis), {}, [job.source.example])


def check_parity(job: Job) -> None:
    assert job.emitted is not None
    items = [job.source.example, *job.source.other_examples()]
    if job.samples is not None:
        items.append(job.samples.held_back[0])
    job.parity = compare(job.emitted, job.cut, job.refitted, items)


def check_unchanged(job: Job) -> None:
    """For edits that claim to be exact: the outputs are the source's, on fresh noise too."""
    assert job.emitted is not None and job.parity is not None
    example, outputs = job.source.example, job.analysis.graph.observed
    items = [example, with_noise(example), *job.source.other_examples()]
    expected, actual = (model.run(items, outputs) for model in (job.baseline, job.emitted))
    errors = [
        (_error(value, job.cut.take(value, before[value]), after[value]), value)
        for before, after in zip(expected, actual, strict=True)
        for value in before
    ]
    worst = _worst(errors, job.parity.tolerance, "the source")
    job.parity = replace(job.parity, error=max(worst, job.parity.error))


def _squashed(value: Value) -> Value | None:
    """The input of the sigmoid or softmax that a value comes from."""
    node = value.producer
    while node is not None and (node.op in ("reshape", "transpose") or node.computes("Identity")):
        node = node.inputs[0].producer
    return node.inputs[0] if node is not None and node.computes("Sigmoid", "Softmax") else None


def _error(value: Value, expected: Array, actual: Array) -> float:
    """Runtimes compute a probability to a share of 1, however small; its logit is compared too."""
    return (
        relative_error(expected, actual, 1)
        if _squashed(value)
        else relative_error(expected, actual)
    )


def _worst(errors: list[tuple[float, Value]], allowed: float, reference: str) -> float:
    for error, value in errors:
        if error > allowed:
            raise ParityError(
                f"the compact model differs from {reference} by {error:.2g} (allowed: {allowed:g}) "
                f"at the output of {value.producer}; nothing was written"
            )
    return max((error for error, _ in errors), default=0.0)


def compare(emitted: Emitted, cut: Cut, refitted: Weights, items: list[Feeds]) -> Parity:
    graph = cut.analysis.graph
    compared, adopted = _taps(graph)
    try:
        runs = emitted.run(items, list(dict.fromkeys(compared + adopted)))
        predict = emitted.predictor()
        shipped = [dict(zip(graph.outputs, predict(item), strict=False)) for item in items]
    except Exception as error:
        raise ParityError(f"the compact model does not run: {first_line(error)}") from error
    executor = Executor(cut.analysis, graph.observed, cut, refitted)
    errors = []
    for item, actual in zip(items, runs, strict=True):
        errors += _errors(executor, item, actual, set(compared), set(adopted))
    # Fused kernels round otherwise, which would move every rounded value after them.
    if all(value.dtype == "bool" for value in adopted):
        for run, outputs in zip(runs, shipped, strict=True):
            floats = (value for value in graph.observed if value in outputs and value in run)
            errors += [(_error(value, run[value], outputs[value]), value) for value in floats]
    # A float32 output of a half-precision model is no more exact than what it was made from.
    allowed = max((tolerance(v.dtype) for v in graph.constants + compared), default=tolerance(""))
    return Parity(_worst(errors, allowed, "its reference"), allowed, len({v for _, v in errors}))


def _taps(graph: Graph) -> tuple[list[Value], list[Value]]:
    """The tensors to compare, and those that the reference takes over from the compact model.

    Rounding turns the least difference into a whole step, and half precision piles differences
    up. So the floats before a rounding are compared, and both models go on from the same result.
    Random numbers are treated alike.
    """
    compared, adopted = [*graph.observed, *filter(None, map(_squashed, graph.observed))], []
    for node in graph.needed_for(graph.observed):
        floats = [value for value in node.inputs if value.varies and value.is_float]
        rounded = [value for value in node.outputs if not value.is_float and value.varies]
        if node.is_sum:
            compared += floats
        elif node.attrs.get("random"):
            compared += floats
            adopted += node.outputs
        elif floats and rounded and node.op != "shape":
            compared += floats
            adopted += rounded
    adopted += [value for value in compared if value.dtype.endswith("float16") and value.producer]
    return list(dict.fromkeys(compared)), adopted


def _errors(
    executor: Executor,
    item: Feeds,
    actual: Mapping[Value, Array],
    compared: set[Value],
    adopted: set[Value],
) -> list[tuple[float, Value]]:
    cut, errors = executor.cut, []

    def tap(value: Value, tensor: Tensor) -> Tensor:
        if value not in actual:
            return tensor
        full = (tensor[0] if value.varies else tensor).numpy()
        if trim := cut.trimmed.get(value):
            errors.append(
                (_error(value, trim.token(cut.take(value, full)), trim.token(actual[value])), value)
            )
            return tensor
        if value in compared and not (value.producer and value.producer.attrs.get("random")):
            if np.isnan(full).all() and full.size:
                raise InputError(
                    f"{value.producer} gives only NaN on the example inputs; pass real ones"
                )
            errors.append((_error(value, cut.take(value, full), actual[value]), value))
        elif value.producer and value.producer.computes("Quantize"):
            # Rounding may go either way, but not by more than a step.
            kept = cut.take(value, full)
            near = kept.shape == actual[value].shape and (np.abs(kept - actual[value]) <= 1).all()
            errors.append((0.0 if near else np.inf, value))
        if value not in adopted or cut.take(value, full).shape != actual[value].shape:
            return tensor
        return to_tensor(cut.put(value, full, actual[value])).view(tensor.shape)

    executor.run([item], tap)
    return errors
