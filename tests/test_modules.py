"""What a torch user gets back."""

import pytest
import secateur
import torch
import torch.nn.functional as F
from hard_cases import CASES
from secateur import InputError
from secateur.compiler.execute.executor import Executor
from support import Formula, assert_same, halve, mlp, randomised, run
from torch import fx, nn


class Attention(nn.Module):
    """Head count and head size are equal, so only running it tells which one shrank."""

    def __init__(self):
        super().__init__()
        self.size, self.num_heads, self.stride = 4, 4, 4
        self.qkv, self.out = nn.Linear(10, 48), nn.Linear(16, 10)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, self.size)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Literal(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 16), nn.Linear(16, 6)

    def forward(self, x):
        return self.b(self.a(x).relu().view(-1, 16))


def stubborn():
    return nn.Sequential(Literal(), mlp(6, 12, 3)).eval()


def test_only_the_attributes_that_shrank_change():
    small = halve(Attention(), torch.randn(2, 5, 10)).model
    assert (small.num_heads, small.size, small.stride) == (2, 4, 4)
    assert (small.qkv.out_features, small.out.in_features) == (24, 8)


def test_split_sizes_and_ties_follow():
    assert halve(*CASES["uneven_split"].build()).model.sizes == [16, 32]
    tied = halve(*CASES["tied_embedding"].build()).model
    assert tied.head.weight is tied.table.weight


def test_the_result_shares_no_memory_with_the_source():
    model = mlp(6, 8, 3)
    small = halve(model, torch.randn(1, 6)).model
    assert not {p.data_ptr() for p in small.parameters()} & {
        p.data_ptr() for p in model.parameters()
    }


def test_a_model_in_training_mode_is_captured_for_inference_and_comes_back_training():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    small = halve(model, torch.randn(4, 6)).model
    assert small.training and small[1].num_features == 4
    assert model[1].num_batches_tracked == small[1].num_batches_tracked == 0


def test_a_literal_size_gives_a_graph_module_that_takes_any_batch():
    model, x = stubborn(), torch.randn(5, 6)
    result = halve(model, x[:1])
    assert isinstance(result.model, fx.GraphModule) and result.report.form == "fx"
    assert "Literal '0'" in result.report.notes[0]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= torch.isin(parameter, result.model.get_parameter(name))
    assert_same(run(result.model, x), run(model, x))


def test_keep_class_leaves_out_what_the_class_cannot_take():
    small = halve(stubborn(), torch.randn(1, 6), keep_class=True).model
    assert isinstance(small[0], Literal)
    assert (small[0].a.out_features, small[1][0].out_features) == (16, 6)


def test_a_symbolic_trace_is_valid_input():
    model, args = CASES["dense_concat"].build()
    assert_same(
        run(halve(fx.symbolic_trace(model), args).model, *args),
        run(halve(model, args).model, *args),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Linear(16, 3))
    result = halve(randomised(model).to(dtype), data=torch.randn(64, 6).to(dtype))
    assert result.report.quality.refitted
    assert (result.model[2].weight.dtype, result.model[2].weight.shape) == (dtype, (3, 8))


@pytest.mark.parametrize(
    "name", ["tied_embedding", "grouped_query_rotary", "weight_norm_conv1d", "recurrent", "fx"]
)
def test_save_and_load(name, tmp_path):
    build = CASES[name].build if name in CASES else lambda: (stubborn(), (torch.ones(2, 6),))
    model, args = build()
    result = halve(model, args)
    with torch.no_grad():
        next(result.model.parameters()).mul_(1.5)  # as fine-tuning would
    result.save(tmp_path / "small")
    assert {file.suffix for file in (tmp_path / "small").iterdir()} == {".json", ".safetensors"}
    fresh, _ = build()
    loaded = secateur.load(tmp_path / "small", fresh)
    assert_same(run(loaded, *args), run(result.model, *args), 0)
    assert len(list(loaded.parameters())) == len(list(result.model.parameters()))
    with pytest.raises(InputError, match="another architecture"):
        secateur.load(tmp_path / "small", mlp(6, 9, 3))
    with pytest.raises(InputError, match="exists"):
        result.save(tmp_path / "small")


def test_saving_as_onnx_writes_the_weights_as_they_are_now(tmp_path):
    x = torch.randn(2, 6)
    result = halve(mlp(6, 8, 3), x, measure=True)
    result.save(tmp_path / "first.onnx")
    assert_same(run(tmp_path / "first.onnx", x), run(result.model, x))
    result.model[0].weight.data *= 2
    result.save(tmp_path / "second.onnx")
    assert_same(run(tmp_path / "second.onnx", x), run(result.model, x))


def test_a_model_that_cannot_be_captured_gets_its_source_line():
    def forward(m, x):
        if x.sum() > 0:
            return m.a(x)
        return x

    with pytest.raises(InputError, match=r"test_modules.py:\d+ \(`if x.sum\(\) > 0:`\)"):
        halve(Formula(forward, a=nn.Linear(6, 6)), torch.randn(1, 6))


def test_a_state_dict_is_not_a_model():
    with pytest.raises(InputError, match="state dict"):
        halve(mlp(6, 8, 3).state_dict(), torch.randn(1, 6))


def test_an_attribute_that_only_equals_a_width_is_left_alone():
    model = Formula(lambda m, x: m.body(x[:, : m.max_width]), body=mlp(6, 32, 3), max_width=32)
    assert halve(model, torch.randn(1, 5, 6)).model.max_width == 32


def test_a_module_under_two_names():
    norm = nn.LayerNorm(16)
    model = Formula(
        lambda m, x: m.b(m.second(m.a(x))),
        a=nn.Linear(6, 16),
        first=norm,
        second=norm,
        b=nn.Linear(16, 3),
    )
    small = halve(model, torch.randn(2, 6)).model
    assert small.first is small.second and small.first.normalized_shape == (8,)


def test_a_head_that_only_training_runs_shrinks_too():
    def forward(m, x):
        y = m.a(x).relu()
        return (m.b(y), m.auxiliary(F.dropout(y))) if m.training else m.b(y)

    model = Formula(forward, a=nn.Linear(6, 16), b=nn.Linear(16, 3), auxiliary=nn.Linear(16, 2))
    result = halve(model, x := torch.randn(2, 6))
    kept = list(result.plan.edits[0].positions)
    assert torch.equal(result.model.auxiliary.weight, model.auxiliary.weight[:, kept])
    assert result.model.train()(x)[1].shape == (2, 2) and not result.report.notes


def test_keep_class_matches_the_stream_to_the_heads():
    model = nn.Sequential(
        nn.Linear(6, 64), nn.TransformerEncoderLayer(64, 4, 100, batch_first=True), nn.Linear(64, 3)
    )
    small = halve(model, torch.randn(2, 5, 6), ratio=0.3, keep_class=True).model
    assert (small[1].self_attn.num_heads, small[0].out_features, small[1].linear1.out_features) == (
        3,
        48,
        70,
    )


def test_a_graph_module_is_called_as_its_example_was():
    class Decoder(Literal):
        def forward(self, x, use_cache=None):
            return super().forward(x)

    assert halve(Decoder(), x := torch.randn(2, 6)).model(x).shape == (2, 6)


@pytest.mark.parametrize("noise", [torch.randn_like, lambda y: torch.randn(2, 8), F.dropout])
def test_a_model_that_draws_random_numbers(noise):
    model = Formula(lambda m, x: m.b((y := m.a(x)) * noise(y)), a=mlp(6, 16, 8), b=mlp(8, 12, 3))
    small = halve(model, torch.randn(2, 6)).model
    assert (small.a[0].out_features, small.b[0].out_features) == (8, 6)


def test_a_model_built_in_inference_mode():
    with torch.inference_mode():
        assert halve(mlp(6, 8, 3), data=torch.randn(16, 6)).model[0].out_features == 4


def test_other_layers_make_another_architecture():
    model = mlp(6, 8, 3)
    plan = halve(model, x := torch.randn(1, 6)).plan
    model[1] = nn.Tanh()
    with pytest.raises(InputError, match="another structure"):
        secateur.apply(plan, model, x)


def test_an_op_that_reads_memory_layout_sees_the_sources():
    def formula(m, x):
        corner = m.b(m.a(x).relu()).as_strided((1, 4, 3, 3), (4 * 64**2, 64**2, 64, 1))
        return m.c(corner)

    model = Formula(formula, a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 4, 1), c=nn.Conv2d(4, 2, 1))
    data = torch.randn(4, 1, 3, 64, 64)
    analysis = secateur.analyze(model, data[0])
    (x,), (y,) = analysis.graph.inputs, analysis.graph.outputs
    outputs = Executor(analysis, [y]).run([{x.name: item.numpy()} for item in data])[y]
    torch.testing.assert_close(outputs, torch.stack([model(item) for item in data]))
