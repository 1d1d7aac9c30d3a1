"""Whole architectures. `make sweep` runs the slow ones, and prints what remains of each."""

import statistics

import pytest
import torch
from architectures import TIMM, TRANSFORMERS, CachedDecoder, Detector, transformer
from support import (
    FRONT_ENDS,
    Positional,
    assert_same,
    export,
    halve,
    randomised,
    run,
    through,
    weight_count,
)

SLOW_DYNAMO = ["torch", "legacy", pytest.param("dynamo", marks=pytest.mark.sweep)]


def shrunk(source, args):
    result = halve(source, args)
    return result, weight_count(result.model) / weight_count(source)


@pytest.mark.parametrize("front_end", SLOW_DYNAMO)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name, front_end):
    model, inputs = transformer(name)
    args = tuple(inputs.values())
    if front_end == "torch":
        result, share = shrunk(model, inputs)
        assert type(result.model) is type(model), result.report.notes
    else:
        result, share = shrunk(export(Positional(model, inputs), args, front_end), args)
    # An encoder's or decoder's last state is an output of the last three, which pins that stream.
    assert share < (0.6 if name in ("t5", "whisper", "detr") else 0.33)
    heads = [width for width in result.report.widths if width.kind == "heads"]
    assert len(heads) >= 2 and all(width.after * 2 == width.before for width in heads)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_pruned_decoder_generates_the_same_with_its_cache_as_without(name):
    model, inputs = transformer(name)
    small = halve(model, inputs).model
    prompt = inputs["input_ids"][:1]
    tokens = [
        small.generate(prompt, max_new_tokens=5, do_sample=False, use_cache=c)
        for c in (True, False)
    ]
    assert torch.equal(*tokens)


@pytest.mark.parametrize("exporter", ["legacy", pytest.param("dynamo", marks=pytest.mark.sweep)])
def test_a_cache_pins_the_key_and_value_heads_and_nothing_else(exporter):
    model, inputs = transformer("llama")
    args = (inputs["input_ids"][:, :3], inputs["attention_mask"], *torch.randn(4, 2, 2, 6, 16))
    source = export(CachedDecoder(model), args, exporter)
    result, share = shrunk(source, args)
    assert share < 0.4
    assert {w.before for w in result.report.widths if not w.pinned_by} == {
        2,
        64,
        128,
    }  # 2 queries a key
    assert [y.shape for y in run(result.model, *args)] == [y.shape for y in run(source, *args)]


@pytest.mark.parametrize("front_end", SLOW_DYNAMO)
@pytest.mark.parametrize("name", ["detector", "deeplab"])
def test_dense_prediction(name, front_end):
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

    model = (
        Detector()
        if name == "detector"
        else deeplabv3_mobilenet_v3_large(weights_backbone=None, aux_loss=True)
    )
    args = (torch.randn(2, 3, 32, 32),)
    result, share = shrunk(through(front_end, randomised(model), args), args)
    assert share < 0.3
    assert result.report.form != "fx"


@pytest.mark.sweep
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_timm(front_end, capsys):
    import timm

    shares, own_class = {}, 0
    for name in TIMM:
        model = randomised(timm.create_model(name))
        args = (torch.randn(1, *model.default_cfg["input_size"]),)
        try:
            source = through(front_end, model, args)
        except pytest.skip.Exception:
            continue
        result, shares[name] = shrunk(source, args)
        if type(result.model) is type(model):
            own_class += 1
            batch = torch.randn(2, *args[0].shape[1:])
            assert_same([run(result.model, batch)[0][:1]], run(result.model, batch[:1]), 1e-3)
            result.model.train()(batch).sum().backward()
    median = statistics.median(shares.values())
    with capsys.disabled():
        print(f"\n{front_end}: {len(shares)} models, median {median:.1%}, own class {own_class}")
        print(", ".join(f"{name} {share:.0%}" for name, share in shares.items()))
    assert len(shares) >= 33
    assert max(shares.values()) < 0.6
    assert median < 0.33
    assert front_end != "torch" or own_class >= 30
