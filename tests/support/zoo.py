"""Small random models of the classes that people patch."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import transformers
from timm.layers import SwiGLU, SwiGLUPacked
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import fourier_act as fa

WIDTH, WIDE = 16, 24
# From version 5, transformers keeps a mixture's experts in 3-D weights, and ViT has an MLP module.
STACKED_EXPERTS = not transformers.__version__.startswith("4.")
_EXPERT = "model.layers.*.mlp.experts.act_fn" if STACKED_EXPERTS else "*.experts.*.act_fn"
_DRAW = torch.Generator().manual_seed(0)
TOKENS = torch.randint(3, 50, (2, 7), generator=_DRAW)
IMAGES = torch.randn(2, 3, 32, 32, generator=_DRAW)
VECTORS = torch.randn(2, 7, WIDTH, generator=_DRAW)

_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDE,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # large enough for the activation to matter
}
_WORDS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZES, **_WORDS, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {**_DECODER, "num_experts_per_tok": 2}


class Kind(NamedTuple):
    build: Callable[[], nn.Module]
    x: torch.Tensor
    place: str  # of the feed-forward activations, with * for a number
    width: int = WIDE


def _hub(name, **settings):
    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**settings))

    return build


def vit(**settings):
    sizes = {"embed_dim": WIDTH, "depth": 2, "num_heads": 2, "mlp_ratio": WIDE / WIDTH}
    return VisionTransformer(32, num_classes=5, **{**sizes, **settings})


def _encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDE, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2)


# Each has two blocks, whose MLPs can be fused.
TRANSFORMERS = {
    "vit": Kind(
        _hub("ViTForImageClassification", **_SIZES, image_size=32),
        IMAGES,
        "vit.layers.*.mlp.activation_fn" if STACKED_EXPERTS else "*.intermediate_act_fn",
    ),
    "gpt2": Kind(
        _hub("GPT2LMHeadModel", n_embd=WIDTH, n_inner=WIDE, n_layer=2, n_head=2, **_WORDS),
        TOKENS,
        "transformer.h.*.mlp.act",
    ),
    "llama": Kind(_hub("LlamaForCausalLM", **_DECODER), TOKENS, "model.layers.*.mlp.act_fn"),
    "bert": Kind(
        _hub("BertForPreTraining", **_SIZES, **_WORDS),
        TOKENS,
        "bert.encoder.layer.*.intermediate.intermediate_act_fn",
    ),
    "phi3": Kind(_hub("Phi3ForCausalLM", **_DECODER), TOKENS, "model.layers.*.mlp.activation_fn"),
    "mixtral": Kind(
        _hub("MixtralForCausalLM", **_EXPERTS, num_local_experts=8),
        TOKENS,
        _EXPERT,
    ),
    "qwen3_moe": Kind(
        _hub("Qwen3MoeForCausalLM", **_EXPERTS, num_experts=8, moe_intermediate_size=12),
        TOKENS,
        _EXPERT,
        12,
    ),
}
FUSABLE = {
    **TRANSFORMERS,
    "timm_vit": Kind(vit, IMAGES, "blocks.*.mlp.act"),
    "timm_swiglu": Kind(lambda: vit(mlp_layer=SwiGLU), IMAGES, "blocks.*.mlp.act"),
    "timm_packed": Kind(lambda: vit(mlp_layer=SwiGLUPacked), IMAGES, "blocks.*.mlp.act", 12),
    "encoder": Kind(_encoder, VECTORS, "layers.*.activation"),
}
MODELS = {
    **FUSABLE,
    # Its config names no activation.
    "bloom": Kind(
        _hub("BloomForCausalLM", hidden_size=WIDTH, n_layer=2, n_head=2, **_WORDS),
        TOKENS,
        "transformer.h.*.mlp.gelu_impl",
        4 * WIDTH,
    ),
    "resnet": Kind(
        lambda: ResNet(BasicBlock, (1, 1, 1, 1), 5, channels=(8, 12, 16, 20)), IMAGES, "*act?"
    ),
    "efficientnet": Kind(lambda: timm.create_model("test_efficientnet"), IMAGES, "*bn?.act"),
}


@functools.cache
def _built(name):
    torch.manual_seed(0)
    return MODELS[name].build().eval()


def build(name):
    """A new model in eval mode, with the same weights each time, and its input."""
    return copy.deepcopy(_built(name)), MODELS[name].x


def logits(model, x):
    output = model(x)
    return output if isinstance(output, torch.Tensor) else output[0]


def activations(model):
    """By each of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, fa.Activation | fa.Maxout)}


def as_if_trained(model):
    """Moves each activation parameter off its start."""
    with torch.no_grad():
        for parameter in fa.activation_parameters(model):
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def patched(name, activation="fourier", **options):
    model, x = build(name)
    fa.patch(model, activation, **options)
    return as_if_trained(model), x
