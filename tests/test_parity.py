"""Corrupted rules and patches must fail the parity check."""

import pytest
import secateur
import torch
from hard_cases import CASES
from secateur.compiler import couplings
from secateur.compiler.cut import Cut
from secateur.compiler.execute import ops
from secateur.compiler.rules import Segment
from support import Formula, halve, mlp, through
from torch import nn

pytestmark = pytest.mark.parametrize("front_end", ["torch", "legacy"])


def corrupt(monkeypatch, op, change):
    sound = couplings.COUPLINGS[op]

    def corrupted(node):
        change(rule := sound(node), node)
        return rule

    monkeypatch.setitem(couplings.COUPLINGS, op, corrupted)


def fails(front_end, model, args, **options):
    with pytest.raises(secateur.ParityError):
        halve(through(front_end, model, args), args, **options)


def test_concat_in_the_wrong_order(monkeypatch, front_end):
    def reverse(rule, node):
        rule.segments[:] = [Segment(p, w, w.size - at - p.size) for p, w, at in rule.segments]

    corrupt(monkeypatch, "concat", reverse)
    fails(front_end, *CASES["dense_concat"].build())


def test_softmax_taken_for_elementwise(monkeypatch, front_end):
    corrupt(monkeypatch, "axiswise", lambda rule, n: rule.tie(n.inputs[0].axes(), n.output.axes()))
    fails(front_end, *CASES["channel_softmax"].build())


def test_a_consumer_that_the_rule_missed(monkeypatch, front_end):
    def forget(rule, node):
        if node.output.shape[-1] == 5:
            rule.contracted.clear()

    corrupt(monkeypatch, "linear", forget)
    model = Formula(
        lambda m, x: (m.b(y := m.a(x).relu()), m.c(y)),
        a=nn.Linear(4, 8),
        b=nn.Linear(8, 3),
        c=nn.Linear(8, 5),
    )
    fails(front_end, model, (torch.randn(2, 4),))


def test_a_statistic_that_the_rule_missed(monkeypatch, front_end):
    corrupt(monkeypatch, "normalize", lambda rule, node: rule.statistics.clear())
    fails(front_end, *CASES["class_token"].build())


def test_an_error_in_a_branch_too_faint_to_show_in_the_output(monkeypatch, front_end):
    corrupt(monkeypatch, "axiswise", lambda rule, n: rule.tie(n.inputs[0].axes(), n.output.axes()))
    model = Formula(
        lambda m, x: x + 1e-7 * m.b(m.a(x).softmax(1)), a=nn.Linear(4, 8), b=nn.Linear(8, 4)
    )
    fails(front_end, model, (torch.randn(2, 4),))


def test_an_error_behind_an_argmax(monkeypatch, front_end):
    corrupt(monkeypatch, "axiswise", lambda rule, n: rule.tie(n.inputs[0].axes(), n.output.axes()))
    model = Formula(
        lambda m, x: m.b(m.a(x).softmax(1)).argmax(1), a=nn.Linear(4, 8), b=nn.Linear(8, 2)
    )
    model.b.bias.data = torch.tensor([5.0, 0.0])
    fails(front_end, model, (torch.randn(2, 4),))


def test_a_wrongly_sliced_bias(monkeypatch, front_end):
    sound = Cut.take
    monkeypatch.setattr(Cut, "take", lambda cut, v, a: sound(cut, v, a[::-1] if v.rank == 1 else a))
    fails(front_end, mlp(6, 16, 3), (torch.randn(2, 6),))


def test_an_executor_that_misreads_the_source(monkeypatch, front_end):
    sound = ops.OPS["linear"]
    monkeypatch.setitem(ops.OPS, "linear", lambda *a, **k: 1.01 * sound(*a, **k))
    fails(front_end, mlp(6, 16, 3), (torch.randn(2, 6),), data=torch.randn(16, 6))
