"""Small random instances of published architectures."""

import torch
from hard_cases import Unit
from support import randomised
from torch import nn

TIMM = """
resnet18 resnext50_32x4d seresnet50 resnest14d res2net50_26w_4s densenet121 vgg11_bn inception_v3
legacy_xception dla34 hrnet_w18_small regnety_008 mobilenetv2_100 mobilenetv3_large_100
mobilenetv4_conv_small efficientnet_b0 tf_efficientnetv2_b0 mixnet_s ghostnet_100 repvgg_a0
cspdarknet53 convnext_atto convnextv2_atto nf_resnet26 deit_tiny_patch16_224
swin_tiny_patch4_window7_224 beit_base_patch16_224 eva02_tiny_patch14_224 mobilevit_xxs levit_128s
poolformer_s12 mixer_s32_224 pvt_v2_b0 efficientvit_b0 fastvit_t8 maxvit_pico_rw_256
""".split()

TRANSFORMERS = ["bert", "distilbert", "vit", "gpt2", "llama", "t5", "whisper", "detr"]


def transformer(name):
    """The model, and its keyword inputs."""
    import transformers as t

    ids = torch.randint(5, 90, (2, 9))
    text = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}
    image = {"pixel_values": torch.randn(2, 3, 32, 32)}
    stack = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 128,
    }
    sides = {
        f"{side}_{size}": value
        for side in ("encoder", "decoder")
        for size, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
    }
    specials = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 99}
    builders = {
        "bert": lambda: (
            t.BertForSequenceClassification(
                t.BertConfig(max_position_embeddings=32, **stack, **specials)
            ),
            text,
        ),
        "distilbert": lambda: (
            t.DistilBertForSequenceClassification(
                t.DistilBertConfig(
                    dim=64,
                    n_layers=2,
                    n_heads=4,
                    hidden_dim=128,
                    max_position_embeddings=32,
                    **specials,
                )
            ),
            text,
        ),
        "vit": lambda: (
            t.ViTForImageClassification(t.ViTConfig(image_size=32, patch_size=8, **stack)),
            image,
        ),
        "gpt2": lambda: (
            t.GPT2LMHeadModel(
                t.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=32, **specials)
            ),
            text,
        ),
        "llama": lambda: (
            t.LlamaForCausalLM(
                t.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **stack, **specials)
            ),
            text,
        ),
        "t5": lambda: (
            t.T5ForConditionalGeneration(
                t.T5Config(d_model=64, d_kv=16, num_heads=4, d_ff=128, num_layers=2, vocab_size=99)
            ),
            text | {"decoder_input_ids": ids[:, :5].clone()},
        ),
        "whisper": lambda: (
            t.WhisperForConditionalGeneration(
                t.WhisperConfig(
                    d_model=64,
                    num_mel_bins=8,
                    max_source_positions=10,
                    max_target_positions=16,
                    decoder_start_token_id=1,
                    **sides,
                    **specials,
                )
            ),
            {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": ids},
        ),
        "detr": lambda: (
            t.DetrForObjectDetection(
                t.DetrConfig(
                    backbone_config=t.ResNetConfig(
                        embedding_size=16,
                        hidden_sizes=[32, 64],
                        depths=[1, 1],
                        out_features=["stage2"],
                    ),
                    d_model=64,
                    num_queries=5,
                    **sides,
                )
            ),
            image,
        ),
    }
    model, inputs = builders[name]()
    return randomised(model), inputs


class CachedDecoder(nn.Module):
    """A decoder that takes and returns its keys and values, as deployed ones do."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, ids, mask, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        output = self.model(
            input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True
        )
        return output.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


class SplitStage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.half_width = outputs // 2
        self.enter, self.leave = Unit(inputs, outputs), Unit(2 * outputs, outputs)
        self.refine = nn.ModuleList(
            nn.Sequential(*(Unit(self.half_width, self.half_width, 3) for _ in range(2)))
            for _ in range(2)
        )

    def forward(self, x):
        parts = list(self.enter(x).split((self.half_width, self.half_width), 1))
        for block in self.refine:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """Like YOLOv8: split stages, a pooling pyramid, a neck, boxes as distributions."""

    def __init__(self, classes=7, bins=4):
        super().__init__()
        self.classes, self.bins = classes, bins
        self.fine = nn.Sequential(Unit(3, 16, 3, 2), Unit(16, 32, 3, 2), SplitStage(32, 32))
        self.coarse = nn.Sequential(Unit(32, 64, 3, 2), SplitStage(64, 64), Unit(64, 32))
        self.pool, self.pyramid = nn.MaxPool2d(5, 1, 2), Unit(128, 64)
        self.up, self.down = nn.Upsample(scale_factor=2), Unit(32, 32, 3, 2)
        self.top_down, self.bottom_up = SplitStage(96, 32), SplitStage(96, 64)
        self.boxes, self.scores = (
            nn.ModuleList(nn.Sequential(Unit(c, 32, 3), nn.Conv2d(32, n, 1)) for c in (32, 64))
            for n in (4 * bins, classes)
        )
        self.expectation = nn.Conv2d(bins, 1, 1, bias=False)

    def forward(self, x):
        fine = self.fine(x)
        pooled = [self.coarse(fine)]
        pooled += [self.pool(pooled[-1]) for _ in range(3)]
        coarse = self.pyramid(torch.cat(pooled, 1))
        fine = self.top_down(torch.cat([self.up(coarse), fine], 1))
        maps = fine, self.bottom_up(torch.cat([self.down(fine), coarse], 1))
        heads = zip(maps, self.boxes, self.scores, strict=True)
        raw = torch.cat([torch.cat([box(y), score(y)], 1).flatten(2) for y, box, score in heads], 2)
        box, score = raw.split((4 * self.bins, self.classes), 1)
        box = self.expectation(box.view(x.shape[0], 4, self.bins, -1).transpose(1, 2).softmax(1))
        return torch.cat([box.view(x.shape[0], 4, -1), score.sigmoid()], 1)
