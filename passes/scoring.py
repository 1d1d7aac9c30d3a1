"""Measures a finished model against the original, in its real runtime, as its outputs suggest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import exp, inf, isnan, log
from operator import attrgetter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..compiler.execute.executor import to_tensor
from ..compiler.execute.outputs import Output
from ..compiler.figures import label_figures, labels_fit, mean_figure
from ..compiler.graph import Array, Feeds, Graph
from ..compiler.limits import DROP
from ..compiler.report import Figure
from ..compiler.samples import all_labels

Predictor = Callable[[Feeds], list[Array]]

# The original's outputs are kept between candidates while they take less than this.
REMEMBERED_BYTES = 2**28


class _Tally:
    """One output of both models. A name gives a value for each item, or for each row."""

    def __init__(self, output: Output) -> None:
        self.output, self.classes = output, 0
        self._seen: dict[str, list[Tensor]] = defaultdict(list)
        self._sums: dict[int, tuple[int, Tensor]] = {}
        self._squares = 0.0

    def __contains__(self, name: str) -> bool:
        return name in self._seen

    def __getitem__(self, name: str) -> Array:
        return torch.cat([part.reshape(-1) for part in self._seen[name]]).numpy()

    def note(self, **values: Tensor) -> None:
        for name, value in values.items():
            self._seen[name].append(value)

    def add(self, before: Tensor, after: Tensor, item: Feeds, tokens: Tensor | None) -> None:
        before, after = before.double(), after.double()
        cosines = F.cosine_similarity(before, after, dim=-1).masked_fill(
            (before == after).all(-1), 1
        )
        self.note(cosine=cosines.mean(), error=(before - after).square().sum())
        count, total = self._sums.get(before.shape[-1], (0, torch.zeros(())))
        self._sums[before.shape[-1]] = count + len(before), total + before.sum(0)
        self._squares += float(before.square().sum())
        if self.output.kind == "features":
            if (labels := all_labels([item])) is None or before.numel() != len(labels):
                return
            # One number for each labelled sample is the score, or the probability, of class 1.
            node = self.output.value.producer
            scores = (
                y.logit(1e-7) if node and node.computes("Sigmoid") else y for y in (before, after)
            )
            before, after = (F.pad(y.reshape(-1, 1), (1, 0)) for y in scores)
        p, q = before.log_softmax(-1), after.log_softmax(-1)
        self.add_classes(p.argmax(-1), q.argmax(-1))
        self.classes, shift = p.shape[-1], q.amax(-1).exp() - p.amax(-1).exp()
        self.note(kl=(p.exp() * (p - q)).nansum(-1).mean(), confidence_shift=shift.mean())
        if tokens is not None and 0 <= tokens.max() < self.classes:
            self.note(
                surprise=torch.stack([F.nll_loss(y, tokens, ignore_index=-1) for y in (p, q)])
            )

    def add_classes(self, before: Tensor, after: Tensor) -> None:
        self.note(before=before, after=after, agreement=(before == after).double().mean())

    def unexplained(self) -> Array:
        """For each item; their mean is the squared error over the variance between samples."""
        sums = self._sums.values()
        explained_by_mean = sum(
            float(total.square().sum()) / count for count, total in sums if count > 1
        )
        variance = max(self._squares - explained_by_mean, 1e-12 * self._squares, 1e-300)
        return np.asarray(self["error"] * len(self["error"]) / variance)


class Scorer:
    def __init__(self, graph: Graph, original: Predictor, items: Sequence[Feeds]) -> None:
        self._graph, self._original, self.items = graph, original, items
        is_ragged = any(node.attrs.get("ragged") for node in graph.nodes)
        floats = [value for value in graph.outputs if value in graph.observed]
        compared = floats or ([] if is_ragged else graph.outputs[:1])
        self._outputs = [Output.of(graph, value) for value in compared]
        self._remembered: list[list[Array]] = []
        self.ignores_labels = False

    def _expected(self, index: int) -> list[Array]:
        if index < len(self._remembered):
            return self._remembered[index]
        outputs = self._original(self.items[index])
        if sum(array.nbytes for array in outputs) * len(self.items) < REMEMBERED_BYTES:
            self._remembered.append(outputs)
        return outputs

    def figures(self, model: Predictor | None) -> dict[str, Figure]:
        """Of a model, or of the original. Of several outputs, the worst counts."""
        tallies = [_Tally(output) for output in self._outputs]
        for index, item in enumerate(self.items):
            expected = self._expected(index)
            both = expected, model(item) if model else expected
            for tally in tallies:
                self._add(tally, item, both)
        figures = {}
        for name, worst in (("agreement", min), ("cosine", min), ("kl", max)):
            if own := [mean_figure(tally[name]) for tally in tallies if name in tally]:
                figures[name] = worst(own, key=attrgetter("value"))
        if own := [mean_figure(1 - tally.unexplained()) for tally in tallies if "error" in tally]:
            figures["r2"] = min(own, key=attrgetter("value"))
        scored = [tally for tally in tallies if "agreement" in tally]
        exact = (self._of_labels(scored[0]) or _of_text(scored[0])) if scored else {}
        if exact:
            drops = [exact[DROP], *(mean_figure(100 * (1 - t["agreement"])) for t in scored[1:])]
        else:
            losses = (t.unexplained() if _is_regressed(t) else 1 - t["agreement"] for t in tallies)
            drops = [mean_figure(100 * loss) for loss in losses]
        return figures | exact | ({DROP: max(drops, key=_nan_last)} if drops else {})

    def _add(self, tally: _Tally, item: Feeds, both: Sequence[list[Array]]) -> None:
        output, graph = tally.output, self._graph
        before, after = (to_tensor(outputs[graph.outputs.index(output.value)]) for outputs in both)
        if not output.value.is_float:
            tally.add_classes(before.flatten(), after.flatten())
            return
        mask = {output.mask: to_tensor(item[output.mask.name])[None]} if output.mask else {}
        rows = (output.rows({output.value: y[None], **mask}) for y in (before, after))
        tally.add(next(rows), next(rows), item, self._next_tokens(output, item))

    def _next_tokens(self, output: Output, item: Feeds) -> Tensor | None:
        """For each row, the token after it or -1, if the scores may be of an input's tokens."""
        first = self._graph.inputs[0]
        if first.is_float or output.kind == "features" or output.value.shape[:-1] != first.shape:
            return None
        tokens = to_tensor(item[first.name]).long()
        real = (
            to_tensor(item[output.mask.name]) != 0 if output.mask else torch.ones_like(tokens) > 0
        )
        return F.pad(tokens.masked_fill(~real, -1)[..., 1:], (0, 1), value=-1)[real]

    def _of_labels(self, tally: _Tally) -> dict[str, Figure]:
        if (labels := all_labels(self.items)) is None:
            return {}
        before = tally["before"]
        classes = tally.classes or max(labels.max(), before.max()) + 1
        self.ignores_labels = not labels_fit(before, labels, classes)
        if self.ignores_labels:
            return {}
        shift = (
            {"confidence_shift": mean_figure(tally["confidence_shift"])} if "kl" in tally else {}
        )
        return label_figures(before, tally["after"], labels) | shift


def _is_regressed(tally: _Tally) -> bool:
    return tally.output.value.is_float and tally.output.kind == "features"


def _nan_last(figure: Figure) -> float:
    return inf if isnan(figure.value) else figure.value


def _of_text(tally: _Tally) -> dict[str, Figure]:
    """Only for a model that does predict the next token."""
    if "surprise" not in tally:
        return {}
    before, after = tally["surprise"].reshape(-1, 2).T
    if before.mean() > 0.75 * log(tally.classes):
        return {}
    rise = mean_figure(after - before, lambda nats: 100 * (exp(min(nats, 700)) - 1))
    return {"perplexity": mean_figure(after, lambda nats: exp(min(nats, 700))), DROP: rise}
