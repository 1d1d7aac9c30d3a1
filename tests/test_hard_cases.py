import copy

import pytest
import secateur
import torch
from hard_cases import CASES, CHANGES_STATISTICS
from support import EXPORTERS, assert_same, export, halve, run, weight_shapes


@pytest.mark.parametrize("name", CASES)
def test_module_shrinks_where_it_must_and_stays_its_class(name):
    case = CASES[name]
    model, args = case.build()
    before = copy.deepcopy(model.state_dict())
    small = halve(model, args).model

    after = small.state_dict()
    assert type(small).__name__ == type(model).__name__
    assert list(after) == list(before)
    for parameter in case.shrinks:
        assert 0.2 <= after[parameter].numel() / before[parameter].numel() <= 0.5, parameter
    for parameter, axis in case.fixed:
        assert after[parameter].shape[axis] == before[parameter].shape[axis]
    assert [y.shape for y in run(small, *args)] == [y.shape for y in run(model, *args)]
    assert all(torch.equal(before[key], tensor) for key, tensor in model.state_dict().items())

    sum(y.sum() for y in torch.utils._pytree.tree_leaves(small.train()(*args))).backward()
    assert all(parameter.grad is not None for parameter in small.parameters())


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", CASES)
def test_onnx_gets_the_shapes_of_the_pruned_module(name, exporter):
    model, args = CASES[name].build()
    expected = export(halve(model, args).model, args, exporter)
    small = halve(export(model, args, exporter), args).model
    assert set(weight_shapes(small)) == set(weight_shapes(expected))
    assert [y.shape for y in run(small, *args)] == [y.shape for y in run(model, *args)]


@pytest.mark.parametrize("name", sorted(CASES.keys() - CHANGES_STATISTICS - {"recurrent"}))
def test_compact_equals_the_model_with_removed_weights_zeroed(name):
    """An oracle without the executor: what slicing dropped is found by value, and set to zero."""
    model, args = CASES[name].build()
    small = halve(model, args).model
    with torch.no_grad():
        for whole, part in zip(model.parameters(), small.parameters(), strict=True):
            whole *= torch.isin(whole, part)
    assert_same(run(small, *args), run(model, *args))


@pytest.mark.parametrize("name", ["chunk_concat", "fused_qkv", "recurrent", "tied_embedding"])
def test_frozen_parameters_change_nothing(name):
    model, args = CASES[name].build()
    expected = halve(model, args).plan.edits
    frozen = halve(model.requires_grad_(False), args)
    assert frozen.plan.edits == expected
    assert not any(parameter.requires_grad for parameter in frozen.model.parameters())


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
@pytest.mark.parametrize("name", CASES)
def test_calibration_and_refit_work_on_every_structure(name, front_end):
    model, args = CASES[name].build()
    batches = [
        tuple(
            torch.randn_like(x) if x.is_floating_point() else torch.randint_like(x, 50)
            for x in args
        )
        for _ in range(24)
    ]
    source = model if front_end == "torch" else export(model, args)
    report = halve(source, args, data=batches).report
    assert report.parameters.after < 0.6 * report.parameters.before
    assert report.quality.divergence < 1e3


def test_grouped_convolution_keeps_equal_counts_not_equal_indices():
    model, args = CASES["grouped_conv"].build()
    positions = [2 * group + i for group in range(4) for i in range(16 * group, 16 * group + 8)]
    plan = secateur.Plan([secateur.Keep(tensor="stem.conv.weight", axis=0, positions=positions)])
    small = secateur.apply(plan, model, args).model
    with torch.no_grad():
        for tensor in (model.stem.bn.weight, model.stem.bn.bias):
            tensor *= torch.isin(torch.arange(64), torch.tensor(positions))
    assert small.four.conv.weight.shape == (64, 8, 3, 3)
    assert_same(run(small, *args), run(model, *args))
