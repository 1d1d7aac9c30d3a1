"""Removing whole residual blocks."""

import pytest
import secateur
import torch
import transformers
from formulaic import Formulaic
from secateur.compiler.edits import RemoveBlock
from support import FRONT_ENDS, Formula, assert_same, mlp, randomised, run, through
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models.resnet import BasicBlock


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.branch = nn.LayerNorm(32), mlp(32, 8, 32)
        for parameter in self.branch[2].parameters():
            parameter.data *= gain

    def forward(self, x):
        return x + self.branch(self.norm(x))


@pytest.mark.usefixtures("stopped_clock")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_search_removes_the_block_that_does_next_to_nothing(front_end):
    model, x = nn.Sequential(Residual(1), Residual(1e-5), Residual(1)).eval(), torch.randn(1, 32)
    source = through(front_end, randomised(model), (x,))
    result = secateur.compile(source, data=torch.randn(64, 32), speedup=1.4, target=Formulaic())
    assert [r.kind for r in result.report.rewrites if r.taken] == ["remove-block"]
    assert_same(run(result.model, x), run(model[::2], x), 1e-4)
    assert_same(run(secateur.apply(result.plan, source).model, x), run(result.model, x), 0)


TEXT_SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def _bert():
    config = transformers.BertConfig(**TEXT_SIZES)
    return transformers.BertForSequenceClassification(config), torch.randint(50, (1, 6))


def _llama():
    config = transformers.LlamaConfig(**TEXT_SIZES)
    config.use_cache = False
    return transformers.LlamaForCausalLM(config), torch.randint(50, (1, 6))


def _vit():
    return VisionTransformer(16, 8, embed_dim=32, depth=2, num_heads=2), torch.randn(1, 3, 16, 16)


def _resnet():
    layers = [nn.Conv2d(3, 8, 1), nn.ReLU(), BasicBlock(8, 8), BasicBlock(8, 8)]
    return nn.Sequential(*layers), torch.randn(1, 3, 4, 4)


@pytest.mark.parametrize(
    ("build", "first", "last"),
    [
        (
            _bert,
            "bert.encoder.layer.0.attention.self.query",
            "bert.encoder.layer.0.attention.output.dense",
        ),
        (_bert, "bert.encoder.layer.1.intermediate.dense", "bert.encoder.layer.1.output.dense"),
        (_llama, "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj"),
        (_vit, "blocks.0.attn.qkv", "blocks.0.attn.proj"),
        (_vit, "blocks.1.mlp.fc1", "blocks.1.mlp.fc2"),
        (_resnet, "2.conv1", "2.bn2"),
    ],
)
def test_a_class_without_a_block_equals_one_whose_branch_ends_in_zeros(
    build, first, last, tmp_path
):
    model, x = build()
    result = secateur.apply(
        secateur.Plan([RemoveBlock(tensor=f"{first}.weight")]), randomised(model), x
    )
    result.save(tmp_path)
    for parameter in model.get_submodule(last).parameters():
        parameter.data.zero_()
    for small in (result.model, secateur.load(tmp_path, model)):
        assert type(small) is type(model) and f"{first}.weight" not in small.state_dict()
        assert_same(run(small, x)[:1], run(model, x)[:1])


def test_a_shortcut_with_a_layer_of_its_own_is_no_block():
    model = Formula(lambda m, x: m.a(x) + m.b(x), a=mlp(8, 8, 8), b=nn.Linear(8, 8))
    assert secateur.analyze(model, torch.ones(1, 8)).blocks == []


def test_what_is_read_outside_a_block_stays():
    def forward(m, x):
        inner = m.a(x)
        return (x + m.b(x * inner)) * inner

    model, x = Formula(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), torch.randn(1, 8)
    small = secateur.apply(secateur.Plan([RemoveBlock(tensor="b.weight")]), model, x).model
    assert_same(run(small, x), [(x * model.a(x)).detach().numpy()])


def test_the_relu_after_a_removed_block_stays_if_the_skip_can_be_negative():
    plan, x = secateur.Plan([RemoveBlock(tensor="0.conv1.weight")]), torch.randn(1, 8, 4, 4)
    small = secateur.apply(plan, nn.Sequential(BasicBlock(8, 8)).eval(), x.abs()).model
    assert isinstance(small, nn.Sequential)
    assert_same(run(small, x), [x.relu().numpy()])
