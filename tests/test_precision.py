"""Estimates in bfloat16, which is asked for here whatever the processor."""

import copy

import pytest
import secateur
import torch
import torch.nn.functional as F
from hard_cases import CASES
from secateur.compiler.execute.executor import Executor
from secateur.passes import precision
from support import Formula, assert_same, halve, mlp, run, through


@pytest.fixture
def rounds(monkeypatch):
    return lambda: monkeypatch.setattr(precision, "gains_by_rounding", lambda analysis: True)


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
@pytest.mark.parametrize("name", CASES)
def test_a_rough_run_is_near_the_model_itself(name, front_end):
    model, args = CASES[name].build()
    analysis = secateur.analyze(through(front_end, model, args), args)
    graph = analysis.graph
    item = {value.name: x.numpy() for value, x in zip(graph.inputs, args, strict=True)}
    tensors = Executor(analysis, graph.outputs, rough=True).run([item] * 2)
    assert_same([tensors[y][1].float().numpy() for y in graph.outputs], run(model, *args), 0.05)


@pytest.mark.parametrize("name", ["class_token", "concat_plus_conv", "fused_qkv"])
def test_a_rough_compile_loses_as_little_as_an_exact_one(name, rounds):
    model, (x,) = CASES[name].build()
    data = torch.randn(96 * len(x), *x.shape[1:])
    exact = halve(model, x, data=data, recover=4)
    rounds()
    rough = halve(model, x, data=data, recover=4)
    assert rough.plan.digest() != exact.plan.digest()
    assert rough.report.quality.divergence < 1.25 * exact.report.quality.divergence


@pytest.mark.parametrize("harm", ["an offset swamps the inputs", "a kernel is missing"])
def test_a_model_that_rounding_harms_is_compiled_exactly(harm, rounds):
    if "offset" in harm:
        model, data = mlp(8, 32, 4), torch.randn(200, 8) + 1000
        model[0].bias.data -= 1000 * model[0].weight.data.sum(1)
    else:
        pooled = lambda m, x: m.b(F.avg_pool3d(m.a(x), 2).flatten(1))  # noqa: E731
        model = Formula(pooled, a=torch.nn.Conv3d(1, 8, 1), b=torch.nn.Linear(8, 4))
        data = torch.randn(200, 1, 2, 2, 2)
        model = through("legacy", model, (data[:1],))
    exact = halve(model, data=data)
    rounds()
    assert halve(model, data=data).plan.digest() == exact.plan.digest()


def test_outputs_with_large_offsets_keep_their_detail(rounds):
    model, data = mlp(8, 128, 128, 4), torch.randn(2000, 8)
    model[-1].weight.data *= 10
    model[-1].bias.data += torch.tensor([300.0, 0, 50, -120])
    exact = halve(model, data=data[:1000], ratio=0.25)
    rounds()
    rough = halve(model, data=data[:1000], ratio=0.25)
    before, after = (
        (r.model(data[1000:]) - model(data[1000:])).square().mean(0) for r in (exact, rough)
    )
    assert rough.plan.digest() != exact.plan.digest() and (after < 1.2 * before).all()


def test_a_teacher_that_rounding_harms_teaches_exactly(rounds):
    rounds()
    base, data = mlp(8, 32, 4), torch.randn(200, 8) + 1000
    teacher = copy.deepcopy(base)
    teacher[0].bias.data -= 1000 * teacher[0].weight.data.sum(1)
    student = Formula(lambda m, x: m.base(x - 1000), base=base)
    result = secateur.recover(student, teacher, data, steps=12)
    assert result.report.recovery.divergence_before < 1e-6
    assert_same(run(result.model, data), run(teacher, data), 1e-3)


def test_recovery_is_judged_without_rounding(rounds):
    rounds()
    model = mlp(8, 32, 4)
    report = secateur.recover(copy.deepcopy(model), model, torch.randn(40, 8), steps=2).report
    assert report.recovery.divergence_before == pytest.approx(0, abs=1e-12)
