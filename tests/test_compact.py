"""Mask-to-shape. The oracle is the masked model itself, on fresh inputs of another size."""

import pytest
import secateur
import torch
import torch.nn.functional as F
from architectures import transformer
from hard_cases import CASES
from secateur.tools.summary import summary
from support import FRONT_ENDS, Formula, assert_same, export, mlp, randomised, run, weight_shapes
from torch import nn
from torch.nn.utils import parametrize, prune

BOTH = pytest.mark.parametrize("front_end", ["torch", "legacy"])
IMAGE, OTHER_IMAGE = (2, 3, 8, 8), (3, 3, 11, 9)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def compacted(model, front_end, shape=(2, 6), other=None, **options):
    x, fresh = torch.randn(shape), torch.randn(other or shape)
    axes = {"dynamic_axes": {"x0": {0: "n", 2: "h", 3: "w"}}} if other else {}
    source = model.eval() if front_end == "torch" else export(model.eval(), (x,), front_end, **axes)
    result = secateur.compact(source, x, **{"align": 1, "measure": False} | options)
    assert_same(run(result.model, fresh), run(model, fresh))
    return result


def widths(result):
    return [width.after for width in result.report.widths if not width.pinned_by]


def convs(*layers):
    return randomised(nn.Sequential(*layers))


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(("layer", "dim"), [(0, 0), (2, 1)])
def test_torch_prune_masks(front_end, layer, dim):
    model = mlp(6, 16, 3)
    prune.ln_structured(model[layer], "weight", amount=10, n=2, dim=dim)
    result = compacted(model, front_end)
    assert sorted(sorted(shape) for shape in weight_shapes(result.model)) == [
        [3],
        [3, 6],
        [6],
        [6, 6],
    ]
    assert prune.is_pruned(model)


def test_parametrizations(tmp_path):
    def masked():
        model, mask = mlp(6, 16, 3), Formula(lambda m, w: w * m.mask)
        mask.register_buffer("mask", (torch.arange(16) % 4 == 0).float()[:, None])
        parametrize.register_parametrization(model[0], "weight", mask)
        return model

    model, x = masked(), torch.randn(2, 6)
    result = compacted(model, "torch")
    assert type(result.model[0]) is nn.Linear and result.model[0].weight.shape == (4, 6)
    assert parametrize.is_parametrized(model[0])
    result.save(tmp_path)
    for fresh in (masked(), mlp(6, 16, 3)):
        assert_same(run(secateur.load(tmp_path, fresh), x), run(model, x))
    assert_same(run(secateur.apply(tmp_path / "plan.json", model).model, x), run(model, x))


@BOTH
def test_a_constant_multiplier(front_end):
    model = Formula(
        lambda m, x: m.b(m.a(x).sigmoid() * m.mask), a=nn.Linear(6, 8), b=nn.Linear(8, 3)
    )
    model.register_buffer("mask", torch.tensor([1.0, 0, 1, 0, 0, 1, 0, 0]))
    result = compacted(model, front_end)
    assert widths(result) == [3]
    assert front_end == "torch" or "Mul" not in {node.op_type for node in result.model.graph.node}


@BOTH
@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        (lambda: nn.Conv2d(12, 4, 3), 4),
        (lambda: nn.Conv2d(12, 4, 3, padding=1), 5),
        (lambda: nn.Conv2d(12, 4, 1, bias=False), 5),
        (
            lambda: nn.Sequential(
                nn.MaxPool2d(3, 2, 1), nn.Conv2d(12, 4, 1, bias=False), nn.BatchNorm2d(4)
            ),
            4,
        ),
        (lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1), nn.Conv2d(12, 4, 1)), 12),
        (lambda: nn.Conv2d(12, 4, 3, padding=1, padding_mode="reflect"), 4),
        (lambda: nn.ConvTranspose2d(12, 4, 3, 2), 12),
    ],
    ids=["bias", "padding", "no bias", "batch norm", "uneven", "reflect", "transposed"],
)
def test_a_zeroed_filter_still_emits_a_constant(front_end, reader, expected):
    model = convs(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.SiLU(), reader())
    model[0].weight[4:8] = 0
    model[1].weight[8:] = 0
    assert widths(compacted(model, front_end, IMAGE, OTHER_IMAGE)) == [expected]


@BOTH
def test_deadness_runs_to_a_fixed_point_both_ways(front_end):
    model = mlp(6, 8, 8, 8, 3)
    model[0].weight[:2] = 0
    model[2].weight[:3, 2:] = 0  # these then read only constants
    model[6].weight[:, :4] = 0
    model[4].weight[4:, 3:5] = 0  # and these then feed only what is ignored
    assert widths(compacted(model, front_end)) == [6, 3, 4]


@BOTH
def test_a_channel_dead_in_one_branch_of_a_sum_stays(front_end):
    model = Formula(
        lambda m, x: m.c((m.a(x) + m.b(x)).tanh()),
        a=nn.Linear(6, 8),
        b=nn.Linear(6, 8),
        c=nn.Linear(8, 3),
    )
    model.a.weight[:5] = 0
    model.b.weight[3:7] = 0
    assert widths(compacted(model, front_end)) == [6]


@BOTH
def test_a_channel_under_a_layer_norm_stays(front_end):
    model = convs(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    model[0].weight[:4] = model[0].bias[:4] = model[2].weight[:, :4] = 0
    assert widths(compacted(model, front_end)) == [8]


@BOTH
def test_zeros_leave_a_euclidean_norm(front_end):
    model = Formula(lambda m, x: m.b(F.normalize(m.a(x))), a=nn.Linear(6, 8), b=nn.Linear(8, 3))
    model.a.weight[:4] = model.a.bias[:3] = 0
    assert widths(compacted(model, front_end)) == [5]


@BOTH
def test_a_unit_that_is_merely_silent_on_the_example_stays(front_end):
    model = mlp(6, 8, 3)
    model[0].bias[:4] = -100
    assert widths(compacted(model, front_end)) == [8]


@BOTH
def test_dead_channels_fill_up_a_tile(front_end):
    model = mlp(6, 64, 3)
    model[0].weight[19:] = 0
    result = compacted(model, front_end, align=16)
    assert widths(result) == [32]
    assert "13 dead" in result.report.notes[0]


@BOTH
@pytest.mark.parametrize("masked", ["values", "output"])
def test_heads(front_end, masked):
    model, args = CASES["fused_qkv"].build()
    if masked == "values":
        model.stem.weight[2 * 96 + 16 : 2 * 96 + 48] = 0
    else:
        model.head.weight[:, 16:48] = 0
    assert widths(compacted(model, front_end, args[0].shape)) == [4]


def test_heads_of_a_bert():
    model, inputs = transformer("bert")
    layers = model.bert.encoder.layer
    layers[0].attention.self.value.weight[:16] = 0
    layers[1].attention.output.dense.weight[:, 32:] = 0
    result = secateur.compact(model, inputs, measure=False)
    assert [width.after for width in result.report.widths if width.kind == "heads"] == [3, 2]
    assert_same([result.model(**inputs).logits.numpy()], [model(**inputs).logits.numpy()])


def test_unstructured_masks_are_reported_as_what_they_are():
    model = mlp(6, 16, 3)
    model[0].weight[:, ::2] = 0
    model[0].weight[:4] = 0
    report = compacted(model, "torch").report
    assert report.masks.zeros_before == pytest.approx(60 / 144)
    assert report.masks.zeros_became_shape == pytest.approx(24 / 60)
    assert report.masks.zeros_after == pytest.approx(36 / 108)
    assert "50% zeros on bytes" in summary(report)
