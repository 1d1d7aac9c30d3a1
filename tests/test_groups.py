import pytest
import secateur
import torch
import torch.nn.functional as F
from hard_cases import CASES
from secateur.compiler.rules import describe
from secateur.tools.benchmarks.scaling import dense_network
from support import FRONT_ENDS, Formula, assert_same, halve, mlp, run, through
from torch import nn

RULES = [
    (nn.Linear(4, 6), (2, 4), "ab,cb,c->ac; contracted b"),
    (nn.Conv2d(4, 6, 3, bias=False), (2, 4, 5, 5), "ab..,cb..->ac..; contracted b"),
    (nn.Conv2d(4, 4, 3, groups=4, bias=False), (2, 4, 5, 5), "ab..,b...->ab.."),
    (nn.Conv1d(4, 8, 3, groups=4, bias=False), (2, 4, 5), "ab.,c..->ac.; b=d*1; c=d*2"),
    (
        nn.Conv1d(4, 8, 3, groups=2, bias=False),
        (2, 4, 5),
        "ab.,c..->ac.; balance b/2; balance c/2; contracted b",
    ),
    (nn.Softmax(1), (2, 4), "a.->a."),
    (nn.Flatten(), (2, 4, 3), "abc->ad; d=b*c"),
    (nn.LayerNorm(4, elementwise_affine=False), (2, 4), "ab->ab; statistics b"),
    (Formula(lambda m, x: torch.cat([x, x], 1)), (2, 4), "ab,ab->ac; b=c[0:4]; b=c[4:8]"),
    (Formula(lambda m, x: x @ x.mT), (2, 4, 3), "abc,acd->abd; paired c; heads a"),
    (Formula(lambda m, x: torch.fft.fftshift(x)), (2, 4), "..->.."),
]


@pytest.mark.parametrize(("module", "shape", "expected"), RULES, ids=[rule[2] for rule in RULES])
def test_rule(module, shape, expected):
    analysis = secateur.analyze(module, torch.randn(shape))
    node = analysis.graph.nodes[-1]
    assert describe(node, analysis.rules[node]) == expected


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fused_qkv", [("heads", 6)]),
        ("einsum_relative_bias", [("heads", 4)]),
        ("grouped_query_rotary", [("heads", 4)]),
        ("builtin_attention", [("heads", 4), ("stream", 64)]),
        ("concat_plus_conv", [("stream", 32), ("stream", 64)]),
        ("squeeze_excite", [("channels", 32), ("channels", 64)]),
    ],
)
def test_both_front_ends_find_the_same_groups(name, expected, front_end):
    model, args = CASES[name].build()
    groups = secateur.analyze(through(front_end, model, args), args).groups
    assert sorted((g.kind, g.width) for g in groups if not g.pinned_by) == expected


@pytest.mark.parametrize("front_end", ["torch", "legacy"])
def test_an_op_without_a_rule_pins_its_channels_and_is_named(front_end):
    model = Formula(
        lambda m, x: m.rest(m.first(x).topk(8).values), first=nn.Linear(4, 8), rest=mlp(8, 12, 3)
    )
    x = torch.randn(2, 4)
    report = halve(through(front_end, model, (x,)), x).report
    assert [op.lower() for op in report.unknown_ops] == ["topk"]
    assert [(w.before, w.after) for w in report.widths] == [(8, 8), (12, 6), (3, 3)]
    assert "topk" in report.widths[0].pinned_by.lower()


def test_why_follows_the_ties_to_the_pin():
    model = Formula(
        lambda m, x: m.b(F.relu(m.a(x)).softmax(1)), a=nn.Linear(4, 8), b=nn.Linear(8, 2)
    )
    analysis = secateur.analyze(model, torch.randn(2, 4))
    (group,) = analysis.matching("a")
    assert [node.source_op for node in analysis.why(group)] == ["linear", "relu", "softmax"]


def test_a_write_through_a_view_is_seen():
    def forward(m, x):
        y = m.a(x)
        y[:, :4] += 1
        return m.rest(y)

    model, x = Formula(forward, a=nn.Linear(4, 8), rest=mlp(8, 12, 3)), torch.randn(2, 4)
    assert_same(run(halve(model, x, ratio=0).model, x), run(model, x))
    assert halve(model, x).model.rest[0].out_features == 6


def test_analysis_is_linear_in_depth():
    usual, deep = (secateur.analyze(dense_network(blocks, growth=8)) for blocks in (4, 40))
    assert len(deep.prunable) == 40 * 31
    assert deep.labels.count <= 10 * usual.labels.count
    assert len(deep.labels.by_kind()[0]) <= 10 * len(usual.labels.by_kind()[0])
