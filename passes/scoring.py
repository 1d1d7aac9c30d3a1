"""Measures a finished model against the original, in its real runtime, as its outputs suggest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import exp, log

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import binomtest, norm
from torch import Tensor

from ..compiler.execute.executor import to_tensor
from ..compiler.execute.outputs import Output
from ..compiler.graph import Array, Feeds, Graph
from ..compiler.limits import DROP, recall_name
from ..compiler.report import Figure
from ..compiler.samples import labels_of

Predictor = Callable[[Feeds], list[Array]]

# The original's outputs are kept between candidates while they take less than this.
REMEMBERED_BYTES = 2**28
# Labels that the original predicts no better than this above chance are for another task.
ABOVE_CHANCE = 0.05
Z = float(norm.ppf(0.975))


def _mean(samples: Sequence[float] | Array, through: Callable[[float], float] = float) -> Figure:
    """With a 95% interval. Each sample is one item's figure, or its paired difference."""
    mean = float(np.mean(samples))
    margin = Z * float(np.std(samples)) / max(len(samples) - 1, 1) ** 0.5
    low, high = sorted((through(mean - margin), through(mean + margin)))
    return Figure(through(mean), (low, high))


def _share(hits: Array) -> Figure:
    low, high = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return Figure(float(hits.mean()), (float(low), float(high)))


def labels_fit(predicted: Array, labels: Array, classes: int) -> bool:
    is_known = len(labels) == len(predicted) and 0 <= labels.min() <= labels.max() < classes
    return bool(is_known and np.mean(predicted == labels) > 1 / classes + ABOVE_CHANCE)


class Scorer:
    def __init__(self, graph: Graph, original: Predictor, items: Sequence[Feeds]) -> None:
        self._graph, self._original, self.items = graph, original, items
        self._floats = [Output.of(graph, v) for v in graph.outputs if v in graph.observed]
        scores = [output for output in self._floats if output.kind != "features"]
        self._scores = scores[0] if scores else None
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
        """Of a model, or of the original."""
        seen: dict[str, list[Tensor]] = defaultdict(list)
        for index, item in enumerate(self.items):
            expected = self._expected(index)
            for name, values in self._compare(
                item, expected, model(item) if model else expected
            ).items():
                seen[name].append(values.reshape(-1))
        arrays = {name: torch.cat(parts).numpy() for name, parts in seen.items()}
        figures = {name: _mean(own) for name, own in arrays.items() if name in ("cosine", "kl")}
        if "cosine" in arrays:
            figures[DROP] = _mean(100 * (1 - arrays["cosine"]))
        if "agreement" in arrays:
            figures["agreement"] = _mean(arrays["agreement"])
            figures[DROP] = _mean(100 * (1 - arrays["agreement"]))
        return figures | self._of_text(arrays) | self._of_labels(arrays)

    def _rows(self, output: Output, item: Feeds, outputs: list[Array]) -> Tensor:
        named = dict(zip(self._graph.outputs, outputs, strict=False))
        named |= {value: item[value.name] for value in self._graph.inputs}
        return output.rows({v: to_tensor(named[v])[None] for v in (output.value, output.mask) if v})

    def _compare(self, item: Feeds, *both: list[Array]) -> dict[str, Tensor]:
        """One item's figures: a mean over the item, or a value for each of its rows."""
        rows = {o: [self._rows(o, item, outputs) for outputs in both] for o in self._floats}
        found = {}
        if rows:
            cosines = [F.cosine_similarity(a, b, dim=-1).mean() for a, b in rows.values()]
            found["cosine"] = torch.stack(cosines).mean()
        if (logits := self._logits(rows, labels_of(item))) is not None:
            p, q = (own.double().log_softmax(-1) for own in logits)
            before, after = p.argmax(-1), q.argmax(-1)
            found["kl"] = (p.exp() * (p - q)).nansum(-1).mean()
            found["confidence_shift"] = (q.amax(-1).exp() - p.amax(-1).exp()).mean()
            found["classes"] = torch.tensor(p.shape[-1])
            found |= self._surprise(item, p, q)
        elif not rows and both[0][0].shape == both[1][0].shape and not self._is_ragged:
            before, after = (to_tensor(outputs[0]).flatten() for outputs in both)
        else:
            return found
        return found | {
            "before": before,
            "after": after,
            "agreement": (before == after).double().mean(),
        }

    @property
    def _is_ragged(self) -> bool:
        return any(node.attrs.get("ragged") for node in self._graph.nodes)

    def _logits(
        self, rows: dict[Output, list[Tensor]], labels: Array | None
    ) -> list[Tensor] | None:
        if self._scores:
            return rows[self._scores]
        output, single = next(iter(rows.items()), (None, []))
        if output is None or labels is None or single[0].numel() != len(labels):
            return None
        # One number for each labelled sample is the score, or the probability, of class 1.
        is_squashed = output.value.producer and output.value.producer.computes("Sigmoid")
        scores = (own.logit(1e-7) if is_squashed else own for own in single)
        return [F.pad(own.reshape(-1, 1), (1, 0)) for own in scores]

    def _surprise(self, item: Feeds, *both: Tensor) -> dict[str, Tensor]:
        """The loss of predicting each next token, if the scores may be of an input's tokens."""
        tokens, output = to_tensor(item[self._graph.inputs[0].name]), self._scores
        if (
            output is None
            or tokens.is_floating_point()
            or output.value.shape[:-1] != self._graph.inputs[0].shape
        ):
            return {}
        real = (
            to_tensor(item[output.mask.name]) != 0
            if output.mask
            else torch.ones_like(tokens).bool()
        )
        follows = F.pad(real[..., 1:], (0, 1))[real]
        targets = tokens.roll(-1, -1)[real][follows].long()
        if not len(targets) or targets.max() >= both[0].shape[-1]:
            return {}
        before, after = (F.nll_loss(own[follows], targets) for own in both)
        return {"surprise before": before, "surprise after": after}

    def _of_text(self, arrays: dict[str, Array]) -> dict[str, Figure]:
        """Only for a model that does predict the next token."""
        if "surprise before" not in arrays:
            return {}
        before, after = arrays["surprise before"], arrays["surprise after"]
        if before.mean() > 0.75 * log(arrays["classes"][0]):
            return {}
        rise = _mean(after - before, lambda nats: 100 * (exp(min(nats, 700)) - 1))
        return {"perplexity": _mean(after, lambda nats: exp(min(nats, 700))), DROP: rise}

    def _of_labels(self, arrays: dict[str, Array]) -> dict[str, Figure]:
        known = [own for item in self.items if (own := labels_of(item)) is not None]
        if not known or "before" not in arrays:
            return {}
        labels, before, after = np.concatenate(known), arrays["before"], arrays["after"]
        classes = (
            arrays["classes"][0] if "classes" in arrays else max(labels.max(), before.max()) + 1
        )
        self.ignores_labels = not labels_fit(before, labels, classes)
        if self.ignores_labels:
            return {}
        was_right, is_right = before == labels, after == labels
        figures = {"accuracy": _share(is_right), "original_accuracy": _share(was_right)}
        figures[DROP] = _mean(100 * (was_right.astype(float) - is_right))
        if "confidence_shift" in arrays:
            figures["confidence_shift"] = _mean(arrays["confidence_shift"])
        for label in np.unique(labels).tolist():
            figures[recall_name(label)] = _share(is_right[labels == label])
        return figures
