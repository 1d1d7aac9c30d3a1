"""What other tools build on."""

import logging
import random

import numpy as np
import pytest
import secateur
import torch
from hard_cases import CASES
from secateur.compiler import custom
from support import Formula, assert_same, export, halve, mlp, run
from torch import nn


@pytest.fixture(autouse=True)
def no_custom_rules(monkeypatch):
    monkeypatch.setattr(custom, "_SIGNATURES", {})


def test_a_heads_slices_are_its_rows_in_each_third():
    model, args = CASES["fused_qkv"].build()
    analysis = secateur.analyze(model, args)
    (heads,) = analysis.prunable
    rows = next(s for s in analysis.slices(heads) if s.tensor == "stem.weight" and s.axis == 0)
    assert (
        rows.positions
        == np.arange(len(model.get_parameter(rows.tensor)))
        .reshape(3, 6, -1)
        .swapaxes(0, 1)
        .reshape(6, -1)
        .tolist()
    )


@torch.library.custom_op("own::mean_variance_normalization", mutates_args=())
def standardise(x: torch.Tensor) -> torch.Tensor:
    return (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), correction=0, keepdim=True)


standardise.register_fake(torch.empty_like)
torch.onnx.register_custom_op_symbolic(
    "own::mean_variance_normalization", lambda graph, x: graph.op("MeanVarianceNormalization", x), 9
)


@pytest.mark.parametrize("front_end", ["torch", "onnx"])
def test_one_registered_rule_serves_both_front_ends(front_end):
    model = Formula(
        lambda m, x: m.b(standardise(m.a(x))), a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 2, 1)
    )
    model.b.weight.data[:, ::2], x = 0, torch.randn(1, 3, 4, 4)
    model.a.weight.data[::2] *= 0.1
    source = model if front_end == "torch" else export(model, (x,))
    assert secateur.analyze(source, x).unknown_ops != []
    secateur.register_rule("own::mean_variance_normalization", ".c.. -> .c..")
    result = halve(source, x)
    assert (result.report.widths[0].after, result.report.unknown_ops) == (4, [])
    assert_same(run(result.model, x), run(model, x), 1e-4)


def test_a_wrong_rule_is_caught():
    model = Formula(lambda m, x: m.b(m.a(x).fliplr()), a=nn.Linear(3, 8), b=nn.Linear(8, 2))
    secateur.register_rule("fliplr", "*c->*c")
    with pytest.raises(secateur.ParityError):
        halve(model, torch.randn(1, 3))
    secateur.register_rule("fliplr", "abc->abc")
    with pytest.raises(secateur.InputError, match="does not fit"):
        halve(model, torch.randn(1, 3))


@pytest.mark.parametrize("grad", [True, False])
def test_it_prints_nothing_and_leaves_global_state_alone(grad, capfd):
    def state():
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return seeds, torch.get_num_threads(), torch.is_grad_enabled(), list(logging.root.handlers)

    model, data = mlp(16, 32, 8), torch.randn(32, 16)
    with torch.set_grad_enabled(grad):
        before = state()
        options = {"sparsity": "2:4:all", "quantize": "int8", "recover": 3, "max_drop": 100}
        secateur.compile(model, data=data, ratio=0.5, threads=2, **options)
        secateur.recover(model, model, data, steps=2)
        secateur.bench(model, None, data, target="torch-cpu", threads=2, seconds=0)
        assert state() == before
    assert capfd.readouterr() == ("", "")


def test_every_public_name_exists():
    assert all(getattr(secateur, name).__doc__ for name in secateur.__all__)
