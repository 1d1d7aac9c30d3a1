import numpy as np
import pytest
import secateur
import torch
import torch.nn.functional as F
from secateur import InputError, Keep, Plan
from support import FRONT_ENDS, Formula, assert_same, export, halve, mlp, randomised, run, through
from torch import nn


def widths(result):
    return [width.after for width in result.report.widths]


def error(model, reference, *args):
    expected = run(reference, *args)[0]
    return np.linalg.norm(run(model, *args)[0] - expected) / np.linalg.norm(
        expected - expected.mean(0)
    )


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_smallest_case_equals_the_masked_model(front_end):
    model, x = mlp(6, 8, 3), torch.randn(5, 6)
    plan = Plan([Keep(tensor="0.bias", axis=0, positions=[0, 2, 5, 7])])
    small = secateur.apply(plan, through(front_end, model, (x,)), x).model
    mask = torch.tensor([1, 0, 1, 0, 0, 1, 0, 1])
    masked = model[2](model[1](model[0](x)) * mask).detach().numpy()
    np.testing.assert_allclose(run(small, x)[0], masked, rtol=0, atol=1e-6)


def test_without_data_the_largest_weights_stay():
    model = mlp(6, 8, 3)
    with torch.no_grad():
        model[0].weight[[1, 3, 4, 6]] *= 0.01
        model[2].weight[:, [1, 3, 4, 6]] *= 0.01
    small = halve(model, torch.randn(1, 6)).model
    assert torch.equal(small[0].weight, model[0].weight[[0, 2, 5, 7]])


@pytest.mark.parametrize(
    ("ratio", "align", "expected"),
    [
        (0.5, 1, [50, 12]),
        (0.5, 16, [64, 16]),
        (0.99, 16, [16, 16]),
        (0.99, 1, [1, 1]),
        (0.5, 32, [64, 24]),
        (0, 1, [100, 24]),
    ],
)
def test_kept_widths_round_up_to_the_tile(ratio, align, expected):
    assert widths(halve(mlp(6, 100, 24, 3), torch.randn(2, 6), ratio=ratio, align=align)) == [
        *expected,
        3,
    ]


def test_keep():
    model, x = mlp(6, 8, 8, 3), torch.randn(2, 6)
    assert widths(halve(model, x, keep="2")) == [4, 8, 3]
    assert widths(halve(model, x, keep=["[02]"])) == [8, 8, 3]
    with pytest.raises(InputError, match="'nothing' matches no group"):
        halve(model, x, keep="nothing")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one goal"),
        ({"ratio": 0.5, "speedup": 2}, "exactly one goal"),
        ({"speedup": 2}, "--data"),
        ({"latency_ms": 2}, "--data"),
        ({"speedup": 0.5}, "above 1"),
        ({"speedup": float("nan")}, "finite"),
        ({"ratio": 1}, "share to remove"),
        ({"ratio": 0.5, "align": 0}, "alignment"),
        ({"ratio": 0.5, "target": "abacus"}, "no target 'abacus'"),
        ({"ratio": 0.5, "data": []}, "no samples"),
        ({"ratio": 0.5, "data": torch.randn(1, 6)}, "held back"),
        ({"ratio": 0.5, "data": torch.randn(9, 7)}, "does not take"),
        ({"ratio": 0.5, "data": torch.randn(9, 2, 3, 6)}, r"expected \(samples, 6\)"),
        ({"ratio": 0.5, "data": torch.ones(9, 6, dtype=torch.uint8)}, "uint8"),
        ({"ratio": 0.5, "data": torch.full((9, 6), torch.nan)}, "NaN"),
        ({"ratio": 0.5, "data": {"pixels": torch.randn(9, 6)}}, "'input'.*'pixels'"),
    ],
)
def test_bad_requests_name_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        secateur.compile(mlp(6, 8, 3), torch.randn(1, 6), **options)


@torch.no_grad()
def with_twins(producer):
    """Makes the second half of the channels multiples of the first, so that half is redundant."""
    half = len(producer.weight) // 2
    for tensor in producer.parameters():
        tensor[half:] = 3 * tensor[:half]


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        (lambda: nn.Linear(12, 16), lambda: nn.Linear(16, 5), (7, 12)),
        (lambda: nn.Conv2d(3, 16, 3), lambda: nn.Conv2d(16, 5, 3, 2, 2, 2), (3, 11, 12)),
        (
            lambda: nn.Conv1d(9, 16, 3),
            lambda: nn.Conv1d(16, 5, 4, padding="same", bias=False),
            (9, 20),
        ),
    ],
)
def test_redundant_channels_cost_nothing(first, second, shape, front_end):
    model = nn.Sequential(first(), nn.ReLU(), second()).eval()
    with_twins(model[0])
    data, fresh = torch.randn(256, *shape), torch.randn(16, *shape)
    source = model if front_end == "torch" else export(model, (data[:1],), batch=True)
    assert error(halve(source, data[:1], data=data).model, model, fresh) < 0.01
    assert error(halve(source, data[:1]).model, model, fresh) > 0.1


def test_the_refit_is_the_least_squares_solution():
    model, data = mlp(10, 16, 4), torch.randn(768, 10)
    small = halve(model, data=data).model
    with torch.no_grad():
        hidden = F.pad(small[:2](data), (0, 1), value=1)
        best = hidden @ torch.linalg.lstsq(hidden, model(data)).solution
        assert F.mse_loss(small(data), model(data)) < 1.02 * F.mse_loss(best, model(data))


def test_the_intercept_goes_into_a_following_batch_norm():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1, bias=False), nn.BatchNorm2d(4)
    )
    with torch.no_grad():
        randomised(model)[0].weight[4:] = 0
        model[0].bias[4:] = 5
    data = torch.randn(64, 3, 6, 6)
    small = halve(model, data=data).model
    assert small[2].bias is None
    assert error(small, model, data) < 0.01


@pytest.mark.parametrize(("bias", "kept"), [(True, [1, 2, 3]), (False, [0, 1, 2])])
def test_a_constant_channel_is_free_only_where_a_bias_can_replace_it(bias, kept):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1, bias=bias)).eval()
    with torch.no_grad():
        model[0].weight.copy_(torch.diag(torch.tensor([0.0, 1, 1, 1])))
        model[0].bias.copy_(torch.tensor([2.0, 0, 0, 0]))
        model[2].weight.copy_(torch.tensor([1, 1, 1, 0.5]))
    small = secateur.compile(model, data=torch.randn(256, 4), ratio=0.25, align=1).model
    assert torch.equal(small[0].weight, model[0].weight[kept])


def test_a_later_branch_repairs_the_residual_sum():
    """`b` can restore the lost part only by aiming at the sum, as its own output was zero."""
    a = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6))
    model = Formula(lambda m, x: m.a(x) + 2 * m.b(x), a=a, b=nn.Linear(6, 6))
    nn.init.zeros_(model.b.weight)
    data = torch.randn(512, 6)
    assert error(halve(model, data=data, ratio=0.75).model, model, data) < 0.02


def test_channels_are_weighed_by_their_effect_on_the_output():
    """The large channels feed only units that the output ignores."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)).eval()
    with torch.no_grad():
        model[0].weight.copy_(torch.diag(torch.tensor([1.0] * 4 + [9.0] * 4)))
        model[1].weight.copy_(torch.eye(8))
        model[2].weight[:, 4:] = 0
    result = halve(model, data=torch.randn(256, 8), keep="1")
    assert result.plan.edits[0].positions == (0, 1, 2, 3)


def test_padding_tokens_stay_out_of_the_statistics(monkeypatch):
    # Contents decide the split, and both compiles need the same one.
    monkeypatch.setattr("secateur.compiler.samples._lot", lambda item, seed: b"")

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(8, 16, 4)

        def forward(self, x, mask):
            return (self.body(x) * mask[..., None]).sum(1)

    model, x = Pooled().eval(), torch.randn(600, 12, 8)
    mask = (torch.arange(12) < torch.randint(1, 6, (600, 1))).long()
    clean, wild = (
        halve(model, data=[(x + noise * (1 - mask[..., None]), mask)]) for noise in (0, 50)
    )
    assert_same(run(wild.model, x, mask), run(clean.model, x, mask), 1e-4)


def test_a_layer_whose_input_never_varies_is_refitted_calmly():
    def forward(m, x):
        return m.head(m.query(m.token + 0 * x[:, :1]) * m.body(x))

    parts = {"query": mlp(6, 16, 4), "body": mlp(6, 16, 4), "head": nn.Linear(4, 3)}
    model = Formula(forward, token=nn.Parameter(torch.randn(1, 6)), **parts)
    result = halve(model, data=torch.randn(200, 6))
    assert result.report.quality.refitted
    assert max(np.abs(tensor).max() for tensor in result.plan.tensors.values()) < 10


def test_a_refit_that_hurts_is_dropped(monkeypatch):
    from secateur.compiler.execute.ridge import Fit, Ridge

    sound = Ridge.solve
    monkeypatch.setattr(Ridge, "solve", lambda *a, **k: Fit(*(-9 * t for t in sound(*a, **k))))
    result = halve(mlp(6, 16, 3), data=torch.randn(128, 6))
    assert not result.report.quality.refitted
    assert not result.plan.tensors


def test_agreement_is_measured_on_samples_that_were_held_back():
    model, data = mlp(6, 32, 4), 3 * torch.randn(768, 6)
    result = halve(model, data=data, ratio=0.9)
    agreement = (run(result.model, data)[0].argmax(1) == run(model, data)[0].argmax(1)).mean()
    assert result.report.quality.samples == 96
    assert result.report.quality.agreement == pytest.approx(agreement, abs=0.1)
    assert agreement < 0.99


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
def test_every_form_of_data_gives_the_same_plan(front_end):
    model, x = mlp(6, 16, 3), torch.randn(40, 6)
    source, labels = through(front_end, model, (x[:1],)), torch.zeros(40)
    name = "input" if front_end == "torch" else "x0"
    forms = [
        x.numpy().astype(np.float64),
        list(x.split(7)),
        (batch for batch in x.split(16)),
        {name: x, "labels": labels},
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), batch_size=8),
    ]
    expected = halve(source, data=x).plan
    for data in forms:
        plan = halve(source, data=data).plan
        assert plan.edits == expected.edits
        assert_same(list(plan.tensors.values()), list(expected.tensors.values()))


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
def test_batches_may_differ_in_length(front_end):
    model = Formula(
        lambda m, x: m.b(m.a(x).relu().view(len(x), x.shape[1], -1).mean(1)),
        a=nn.Linear(12, 16),
        b=nn.Linear(16, 3),
    )
    with_twins(model.a)
    x, batches = torch.randn(1, 5, 12), [torch.randn(40, length, 12) for length in (3, 5, 9)]
    source = (
        model if front_end == "torch" else export(model, (x,), dynamic_axes={"x0": {1: "length"}})
    )
    small, fresh = halve(source, x, data=batches).model, torch.randn(1, 7, 12)
    assert_same(run(small, fresh), run(model, fresh), 0.02)


def test_the_library_is_silent_and_leaves_global_state_alone(capfd):
    model, data = mlp(6, 16, 3).train(), torch.randn(32, 6)
    state = torch.get_rng_state()
    result = secateur.compile(model, data=data, ratio=0.5, align=1)
    assert capfd.readouterr() == ("", "")
    assert torch.equal(state, torch.get_rng_state())
    assert torch.is_grad_enabled() and model.training and torch.get_num_threads() == 1
    assert result.report.latency.after.p99_ms >= result.report.latency.after.median_ms > 0


def test_counts():
    report = halve(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 2, 1)), torch.randn(1, 3, 6, 6)
    ).report
    assert (report.parameters.before, report.parameters.after) == (8 * 28 + 18, 4 * 28 + 10)
    assert (report.macs.before, report.macs.after) == (16 * (8 * 27 + 16), 16 * (4 * 27 + 8))


def test_a_huge_output_does_not_starve_the_layers_before_it_of_samples(monkeypatch):
    model, data = mlp(8, 32, 32, 4000), torch.randn(600, 8)
    roomy = halve(model, data=data).model
    monkeypatch.setattr("secateur.passes.refit.FRAME_BYTES", 2**20)
    tight = halve(model, data=data).model
    assert torch.equal(tight[2].weight, roomy[2].weight)
    assert not torch.equal(tight[4].weight, roomy[4].weight)
