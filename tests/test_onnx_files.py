"""ONNX as other tools write it."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import secateur
import torch
from architectures import transformer
from hard_cases import CASES
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers import float16, optimizer
from secateur import InputError
from secateur.frontends.onnx import storage
from support import (
    Formula,
    Positional,
    assert_same,
    export,
    halve,
    mlp,
    run,
    weight_count,
    weight_shapes,
)
from torch import nn


def parsed(text, opset=17, ir_version=8, **shapes):
    """A model from ONNX's text form, with random weights of the given shapes."""
    header = (
        f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "own" : 1, "com.microsoft" : 1]>'
    )
    model, random = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.standard_normal(shape).astype(np.float32) / 2
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def zeroed_like(source, small):
    """The source with every weight set to zero that the compact model no longer has."""
    kept = np.concatenate([numpy_helper.to_array(t).ravel() for t in small.graph.initializer])
    masked = onnx.ModelProto()
    masked.CopyFrom(source)
    for tensor in masked.graph.initializer:
        array = numpy_helper.to_array(tensor)
        if array.dtype == np.float32 and array.size > 1:
            tensor.CopyFrom(numpy_helper.from_array(array * np.isin(array, kept), tensor.name))
    return masked


def check_halved(source, *args, share=0.55):
    small = halve(source, args).model
    onnx.checker.check_model(small)
    assert weight_count(small) <= share * weight_count(source)
    assert_same(run(small, *args), run(zeroed_like(source, small), *args))
    return small


def noise(*shape):
    return torch.randn(shape).numpy()


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 18])
@pytest.mark.parametrize(
    "name", ["uneven_split", "channel_slice", "padded_shortcut", "flatten_linear"]
)
def test_opsets(name, opset):
    model, args = CASES[name].build()
    if opset == 7 and name == "flatten_linear":
        model.norm = nn.Identity()
    source = export(model, args, opset_version=opset, keep_initializers_as_inputs=opset < 9)
    small = check_halved(source, *args)
    assert (small.opset_import, small.ir_version) == (source.opset_import, source.ir_version)


def test_metadata_names_and_dynamic_axes_survive():
    model, args = CASES["fused_qkv"].build()
    source = export(model, args, dynamic_axes={"x0": {0: "batch", 1: "tokens"}})
    onnx.helper.set_model_props(source, {"licence": "MIT"})
    source.doc_string, source.model_version, source.graph.doc_string = "about", 7, "graph"
    source.graph.node[0].doc_string = "first"
    untouched = source.SerializeToString()
    small = check_halved(source, *args)
    assert source.SerializeToString() == untouched
    assert (small.doc_string, small.model_version, small.graph.doc_string) == ("about", 7, "graph")
    assert (
        small.metadata_props == source.metadata_props and small.graph.node[0].doc_string == "first"
    )
    assert (small.graph.input, small.graph.output) == (source.graph.input, source.graph.output)
    assert {t.name for t in source.graph.initializer} <= {t.name for t in small.graph.initializer}
    assert len(small.graph.node) <= len(source.graph.node)
    other = noise(5, 11, 40)
    assert_same(run(small, other), run(zeroed_like(source, small), other))


def test_heads_merged_with_a_dynamic_batch_of_one():
    def forward(m, x):
        batch, tokens = x.shape[0], x.shape[1]
        q = m.a(x).view(batch, tokens, 4, 6).transpose(1, 2).reshape(batch * 4, tokens, 6)
        y = (q @ q.transpose(1, 2)).softmax(-1) @ q
        return m.b(y.view(y.shape[0] // 4, 4, tokens, 6).transpose(1, 2).reshape(batch, tokens, 24))

    source = export(
        Formula(forward, a=nn.Linear(5, 24), b=nn.Linear(24, 3)),
        (torch.randn(2, 7, 5),),
        batch=True,
    )
    small = check_halved(source, noise(1, 7, 5))
    other = noise(6, 7, 5)
    assert_same(run(small, other), run(zeroed_like(source, small), other))


def test_a_size_used_as_a_value_keeps_its_value():
    source = parsed(
        """g (float[N,4] x) => (float[N,3] y) {
            h = MatMul(x, a)
            s = Shape(h)
            one = Constant<value = int64 {1}>()
            n = Gather(s, one)
            f = Cast<to = 1>(n)
            scaled = Div(h, f)
            y = MatMul(scaled, b)
        }""",
        a=(4, 8),
        b=(8, 3),
    )
    check_halved(source, noise(2, 4))


def test_weights_in_constant_nodes():
    source = export(mlp(6, 16, 3), (torch.randn(2, 6),))
    nodes = [
        onnx.helper.make_node("Constant", [], [t.name], value=t) for t in source.graph.initializer
    ]
    source.graph.CopyFrom(
        onnx.helper.make_graph(
            [*nodes, *source.graph.node], "g", source.graph.input, source.graph.output
        )
    )
    assert sorted(weight_shapes(halve(source).model)) == [(3,), (3, 8), (8,), (8, 6)]


def test_a_merged_initializer_is_sliced_for_each_use():
    source = parsed(
        """g (float[2,4] x) => (float[2,3] y, float[2,8] z) {
            h = Gemm(x, a, shared)
            r = Relu(h)
            y = MatMul(r, b)
            z = Gemm(x, c, shared)
        }""",
        a=(4, 8), b=(8, 3), c=(4, 8), shared=(8,),
    )  # fmt: skip
    assert sorted(weight_shapes(halve(source).model)) == [(4,), (4, 3), (4, 4), (4, 8), (8,)]


def test_channels_last_with_same_padding_and_unsorted_nodes():
    source = parsed(
        """g (float[1,9,9,3] x) => (float[1,2] y) {
            y = MatMul(mean, c)
            t = Transpose<perm = [0,3,1,2]>(x)
            h = Conv<auto_pad = "SAME_UPPER", strides = [2,2]>(t, a)
            p = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [2,2]>(h)
            q = MaxPool<kernel_shape = [2,2], strides = [2,2], ceil_mode = 1>(p)
            back = Transpose<perm = [0,2,3,1]>(q)
            biased = Add(back, b)
            mean = ReduceMean<axes = [1,2], keepdims = 0>(biased)
        }""",
        a=(8, 3, 4, 4), b=(8,), c=(8, 2),
    )  # fmt: skip
    check_halved(source, noise(1, 9, 9, 3))


def test_local_functions():
    source = parsed(
        """g (float[2,4] x) => (float[2,3] y) {
            h = own.Dense(x, a)
            y = own.Dense(h, b)
        }
        <domain: "own", opset_import: ["" : 17]>
        Dense (x, w) => (y) {
            t = MatMul(x, w)
            y = Tanh(t)
        }""",
        a=(4, 8), b=(8, 3),
    )  # fmt: skip
    check_halved(source, noise(2, 4))


def test_subgraphs_survive_and_pin_what_they_read():
    source = parsed(
        """g (float[2,4] x, bool flag) => (float[2,3] y) {
            h = MatMul(x, a)
            chosen = If(flag) <
                then_branch = t () => (float[2,8] u) { u = MatMul(h, inner) },
                else_branch = e () => (float[2,8] v) { v = Relu(h) }
            >
            wide = MatMul(chosen, b)
            y = MatMul(wide, c)
        }""",
        a=(4, 8), inner=(8, 8), b=(8, 32), c=(32, 3),
    )  # fmt: skip
    for flag in (True, False):
        small = check_halved(source, noise(2, 4), np.array(flag), share=0.62)
    assert small.graph.node[1] == source.graph.node[1]
    assert secateur.analyze(source).unknown_ops == ["If"]


def test_floats_before_a_selection_of_any_length_are_pruned_and_checked():
    source = parsed(
        """g (float[5,4] x) => (int64[2,N] y) {
            h = MatMul(x, a)
            scores = MatMul(h, b)
            positive = Relu(scores)
            y = NonZero(positive)
        }""",
        a=(4, 8), b=(8, 3),
    )  # fmt: skip
    assert halve(source, data=noise(50, 4)).report.parity.tensors == 1
    check_halved(source, noise(5, 4))


@pytest.mark.parametrize("name", ["squeeze_excite", "class_token", "fused_qkv"])
def test_half_precision(name):
    model, args = CASES[name].build()
    source = float16.convert_float_to_float16(export(model, args), keep_io_types=True)
    result = halve(source, args, data=[(torch.randn_like(args[0]),) for _ in range(16)])
    assert weight_count(result.model) < 0.55 * weight_count(source)
    assert result.report.parity.tolerance == 1e-2
    assert {t.data_type for t in result.model.graph.initializer} <= {
        onnx.TensorProto.FLOAT16,
        onnx.TensorProto.INT64,
    }


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x0": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
@pytest.mark.parametrize("name", ["dense_concat", "mlp"])
def test_int8(name, form, tmp_path):
    model, args = (
        CASES[name].build() if name in CASES else (mlp(40, 64, 32, 8), (torch.randn(2, 40),))
    )
    onnx.save(export(model, args), dense := tmp_path / "dense.onnx")
    path = tmp_path / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(dense, path, weight_type=quantization.QuantType.QUInt8)
    else:
        layout = quantization.QuantFormat[form]
        quantization.quantize_static(
            dense, path, Calibration(*args), quant_format=layout, per_channel=True
        )
    for data in (None, torch.randn(16, *args[0].shape[1:])):
        result = halve(path, args, data=data)
        assert weight_count(result.model) < 0.5 * weight_count(onnx.load(path))
        assert result.report.parity.tolerance == 1e-4


def ops(model):
    return {node.op_type for node in model.graph.node}


def test_fused_convolutions_and_products(tmp_path):
    for name, fused in [("flatten_linear", {"FusedConv"}), ("fused_qkv", {"FusedMatMul"})]:
        model, args = CASES[name].build()
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        onnxruntime.InferenceSession(export(model, args).SerializeToString(), options)
        source = onnx.load(tmp_path / "fused.onnx")
        assert fused <= ops(source)
        check_halved(source, *args)


@pytest.mark.parametrize("attention", [
    "Attention<num_heads = 4>(e, qkv, qkv_bias, lengths)",
    "Attention<num_heads = 4, qkv_hidden_sizes = [32,32,32], unidirectional = 1>"
    "(e, qkv, qkv_bias, mask)",
    "MultiHeadAttention<num_heads = 4>(q, k, v, qkv_bias, mask)",
])  # fmt: skip
def test_fused_transformer_ops(attention):
    packed = attention.startswith("Attention")
    projections = "" if packed else "q = MatMul(e, wq) k = MatMul(e, wk) v = MatMul(e, wv)"
    source = parsed(
        f"""g (int32[B,T] ids, int32[B,T] mask) => (float[B,T,3] y) {{
            e, lengths = com.microsoft.EmbedLayerNormalization(
                ids, mask, words, places, kinds, g0, b0, mask)
            {projections}
            mixed = com.microsoft.{attention}
            out = MatMul(mixed, proj)
            n, , , sum = com.microsoft.SkipLayerNormalization(out, e, g1, b1, proj_bias)
            wide = MatMul(n, up)
            active = com.microsoft.BiasGelu(wide, up_bias)
            narrow = MatMul(active, down)
            last = com.microsoft.SkipSimplifiedLayerNormalization(narrow, sum, g2)
            y = MatMul(last, head)
        }}""",
        words=(20, 16), places=(300, 16), kinds=(2, 16), qkv_bias=(96,), proj=(32, 16),
        up=(16, 40), up_bias=(40,), down=(40, 16), head=(16, 3),
        **({"qkv": (16, 96)} if packed else dict.fromkeys(["wq", "wk", "wv"], (16, 32))),
        **dict.fromkeys(["g0", "b0", "g1", "b1", "g2", "proj_bias"], (16,)),
    )  # fmt: skip
    ids = np.arange(12, dtype=np.int32).reshape(2, 6)
    args = (ids, (ids < 10).astype(np.int32))
    report = halve(source, args, data=[args] * 8).report
    assert sorted((w.before, w.after) for w in report.widths) == [(3, 3), (4, 2), (16, 8), (40, 20)]
    stream = next(width.group for width in report.widths if width.before == 16)
    small = halve(source, args, keep=stream).model
    assert_same(run(small, *args), run(zeroed_like(source, small), *args))


def test_a_bert_that_onnx_runtime_optimised():
    model, inputs = transformer("bert")
    args = tuple(inputs.values())
    dense = export(Positional(model, inputs), args, opset_version=14)
    source = optimizer.optimize_model(dense, "bert", 4, 64, opt_level=0).model
    assert "SkipLayerNormalization" in ops(source)
    assert weight_count(halve(source, args).model) < 0.5 * weight_count(source)


def test_external_data_also_behind_a_link(tmp_path):
    source = export(mlp(60, 80, 3), (torch.randn(2, 60),))
    expected = halve(source).model.SerializeToString()
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.data").rename(tmp_path / "blob")
    with pytest.raises(InputError, match="cannot read the model's weights"):
        halve(tmp_path / "m.onnx")
    (tmp_path / "m.data").symlink_to(tmp_path / "blob")
    assert halve(tmp_path / "m.onnx").model.SerializeToString() == expected


def test_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    x = torch.randn(2, 60)
    source = export(mlp(60, 80, 3), (x,))
    expected = run(halve(source).model, x)
    monkeypatch.setattr(storage, "INLINE_BYTES", 1000)
    result = halve(source)
    for _ in range(2):
        result.save(tmp_path / "small.onnx", force=True)
    assert (tmp_path / "small.onnx.data").stat().st_size == 40 * 60 * 4
    assert_same(run(tmp_path / "small.onnx", x), expected, 0)
    assert_same(run(result.model, x), expected, 0)
