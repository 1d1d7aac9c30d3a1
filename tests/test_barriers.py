import pytest
import secateur
import torch
import torch.nn.functional as F
from formulaic import Formulaic
from hard_cases import CASES, Unit
from secateur.latency import barrier_costs
from support import FRONT_ENDS, Formula, assert_same, randomised, run, through
from timm import layers
from torch import nn
from torchvision.ops import SqueezeExcitation

IMAGE = torch.ones(2, 3, 8, 8)
SE = [("squeeze-excite", "se")]
BLOCKS = {
    "conv, sigmoid": (lambda: layers.SEModule(32), SE),
    "adaptive pool, hard sigmoid": (
        lambda: SqueezeExcitation(32, 8, scale_activation=nn.Hardsigmoid),
        SE,
    ),
    "one layer": (lambda: layers.EffectiveSEModule(32), SE),
    "spelled-out hard sigmoid": (
        lambda: Formula(
            lambda m, x: x * (F.relu6(m.a(x.mean((2, 3))) + 3) / 6)[..., None, None].expand_as(x),
            a=nn.Linear(32, 32),
        ),
        SE,
    ),
    "whole-map pool": (
        lambda: Formula(lambda m, x: x * m.a(F.avg_pool2d(x, 8)).sigmoid(), a=nn.Conv2d(32, 32, 1)),
        SE,
    ),
    "rows, then columns": (
        lambda: Formula(
            lambda m, x: x * m.a(x.mean(3).mean(2)).sigmoid()[..., None, None], a=nn.Linear(32, 32)
        ),
        SE,
    ),
    "eca": (lambda: layers.EcaModule(32), [("squeeze-excite", "eca")]),
    "cbam": (
        lambda: layers.create_attn("cbam", 32),
        [("squeeze-excite", "cbam"), ("spatial-gate", None)],
    ),
    "a mean alone": (
        lambda: Formula(lambda m, x: x - x.mean((2, 3), keepdim=True)),
        [("global-reduction", None)],
    ),
    "instance norm": (lambda: nn.InstanceNorm2d(32), [("global-norm", None)]),
    "swish": (lambda: Formula(lambda m, x: x * m.a(x).sigmoid(), a=nn.Conv2d(32, 32, 1)), []),
}


def around(block):
    return randomised(nn.Sequential(Unit(3, 32), block, nn.Conv2d(32, 10, 1)))


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("name", BLOCKS)
def test_barriers_are_found_from_structure(name, front_end):
    block, expected = BLOCKS[name]
    analysis = secateur.analyze(through(front_end, around(block()), (IMAGE,)), IMAGE)
    assert [(barrier.kind, barrier.variant) for barrier in analysis.barriers] == expected


def test_a_transformer_has_none():
    assert secateur.analyze(*CASES["builtin_attention"].build()).barriers == []


def test_what_a_gate_costs():
    analysis = secateur.analyze(around(layers.SEModule(32, rd_channels=8)), IMAGE)
    (cost,) = barrier_costs(analysis, secateur.Lut(Formulaic(barrier=1)))
    assert (cost.name, cost.splits, cost.passes) == ("1", ["0.conv", "2"], 3)
    assert cost.bytes == 3 * 2 * 32 * 64 * 4
    assert cost.macs_share == pytest.approx(512 / (512 + 64 * 32 * 13))
    assert cost.time_share == pytest.approx(1.512 / (1.512 + 0.416), abs=0.001)


class Gate(nn.Module):
    def __init__(self, liveliness):
        super().__init__()
        self.squeeze, self.excite = nn.Conv2d(32, 8, 1), nn.Conv2d(8, 32, 1)
        self.excite.weight.data *= liveliness
        self.excite.bias.data.normal_()

    def forward(self, x):
        return x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).tanh()).sigmoid()


class Gated(nn.Module):
    """One gate is a constant in all but name, and the other is not."""

    def __init__(self, before_sum):
        super().__init__()
        self.before_sum, self.stem = before_sum, Unit(3, 32)
        self.branch = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32))
        self.idle, self.lively = Gate(0), Gate(30)
        self.mix, self.head = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 10, 1)

    def forward(self, x):
        y = self.stem(x)
        y = y + self.idle(self.branch(y)) if self.before_sum else self.idle(y)
        return self.head(self.lively(self.mix(y)))


def compiled(source, **options):
    data = torch.randn(64, 3, 1, 1) + torch.randn(64, 3, 8, 8)
    return secateur.compile(source, data=data, speedup=1.5, target=Formulaic(barrier=9), **options)


@pytest.mark.usefixtures("stopped_clock")
@pytest.mark.parametrize("before_sum", [False, True])
@pytest.mark.parametrize("front_end", ["torch", "legacy"])
def test_the_search_removes_the_gate_that_does_nothing(front_end, before_sum, tmp_path):
    model, x = randomised(Gated(before_sum)), torch.randn(1, 3, 8, 8)
    model.idle.excite.weight.data.zero_()
    source = through(front_end, model, (x,))
    result = compiled(source)
    gates = [(r.name.strip("/"), r.taken) for r in result.report.rewrites if r.kind == "fix-gate"]
    assert gates == [("idle", True), ("lively", False)]
    assert result.report.rewrites[0].saved_ms == pytest.approx(9.512, abs=0.01)
    assert_same(run(result.model, x), run(model, x), 1e-3)
    assert_same(run(secateur.apply(result.plan, source).model, x), run(result.model, x), 0)
    assert_same(
        run(secateur.apply(result.plan, source, structure_only=True).model, x), run(model, x)
    )
    if front_end == "torch":
        assert isinstance(result.model.idle, nn.Identity)
        result.save(tmp_path)
        assert_same(run(secateur.load(tmp_path, Gated(before_sum)), x), run(result.model, x), 0)
    else:
        assert not any("idle" in tensor.name for tensor in result.model.graph.initializer)


@pytest.mark.usefixtures("stopped_clock")
@pytest.mark.parametrize("options", [{"keep_gates": True}, {"keep": "*.excite"}])
def test_gates_can_be_kept(options):
    with pytest.raises(secateur.GoalError):
        compiled(randomised(Gated(False)), **options)


@pytest.mark.usefixtures("stopped_clock")
def test_a_gate_written_into_forward_leaves_a_graph_module():
    model, _ = CASES["squeeze_excite"].build()
    target = Formulaic(barrier=9)
    target.milliseconds = lambda module: (
        1 + 9 * any("excite" in name for name in module.state_dict())
    )
    result = secateur.compile(model, data=torch.randn(32, 3, 8, 8), speedup=3, target=target)
    assert result.report.form == "fx"
    assert {name.split(".")[0] for name in result.model.state_dict()} == {"stem", "head"}


@pytest.mark.usefixtures("stopped_clock")
def test_a_refit_keeps_the_mean_that_was_folded_into_its_layer():
    gate = Gate(0)
    model = nn.Sequential(
        nn.Conv2d(3, 256, 1), nn.Conv2d(256, 32, 1), gate, nn.Tanh(), nn.Conv2d(32, 10, 1)
    )
    data, target = torch.randn(64, 3, 8, 8), Formulaic(barrier=5)
    result = secateur.compile(model, data=data, speedup=3, target=target)
    assert isinstance(result.model[2], nn.Identity) and result.model[0].out_channels < 256
    assert_same(run(result.model, data), run(model, data), 1e-2)
