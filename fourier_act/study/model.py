"""timm's vision transformer around the library's blocks. Its state_dict is timm's."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fourier_act.config import GLU_VARIANTS
from fourier_act.modules.base import Activation
from fourier_act.modules.blocks import FeedForward, GatedFFN
from fourier_act.modules.mlp import apply_dropout
from fourier_act.study.recipes import Recipe
from fourier_act.study.settings import ActivationChoice

Block = Any  # timm's; its own annotations do not say what layers it has


class FusedDropout(nn.Dropout):
    """Dropout through the kernels, which on a CPU are many times faster than PyTorch's."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p if self.training else 0.0)


class ClassTokenViT(VisionTransformer):
    """Gives timm's logits and gradients, but its last block computes only the token they use."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        *blocks, last = self.blocks
        x = self._pos_embed(self.patch_embed(x))
        for block in blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(_class_token(last, x)))
        return logits


def _class_token(block: Block, x: Tensor) -> Tensor:
    """block(x)[:, 0].

    With one query, no key or value need be formed: q·(K t) is (K' q)·t, and a weighted mean of
    V t + b is V (the weighted mean of t) + b. The key's bias cancels in the softmax.
    """
    attention, tokens = block.attn, block.norm1(x)
    heads = (attention.num_heads, attention.head_dim)
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    query_bias, _, value_bias = attention.qkv.bias.chunk(3)
    query = F.linear(tokens[:, 0], to_query, query_bias).view(-1, *heads) * attention.scale
    probes = torch.einsum("bhd,hdc->bhc", query, to_key.unflatten(0, heads))
    means = (probes @ tokens.mT).softmax(-1) @ tokens
    values = torch.einsum("bhc,hdc->bhd", means, to_value.unflatten(0, heads))
    token = x[:, 0] + attention.proj_drop(attention.proj(values.flatten(1) + value_bias))
    output: Tensor = token + block.mlp(block.norm2(token))
    return output


def vision_transformer(
    recipe: Recipe, classes: int, choice: ActivationChoice, seed: int = 0
) -> ClassTokenViT:
    """A Fourier series without channels is shared. Otherwise each block has its own activation."""
    torch.manual_seed(seed)
    model = ClassTokenViT(
        img_size=recipe.size,
        patch_size=recipe.patch,
        in_chans=recipe.channels,
        num_classes=classes,
        embed_dim=recipe.width,
        depth=recipe.depth,
        num_heads=recipe.heads,
        weight_init="skip",
    )
    gated, hidden = choice.name in GLU_VARIANTS, _hidden_width(recipe, choice)
    shared = choice.build(hidden) if choice.is_shared else None
    model.pos_drop = FusedDropout(recipe.dropout)
    blocks: list[Block] = list(model.blocks)
    for block in blocks:
        activation = choice.build(hidden) if shared is None else shared
        mlp = GatedFFN if gated else FeedForward
        block.mlp = mlp(recipe.width, hidden, activation, bias=True, dropout=recipe.dropout)
        block.attn.proj_drop = FusedDropout(recipe.dropout)
    _initialise(model, seed)
    return model


def _hidden_width(recipe: Recipe, choice: ActivationChoice) -> int:
    """A gated block is narrower, for about as many weights."""
    return 8 * recipe.width // 3 if choice.name in GLU_VARIANTS else 4 * recipe.width


def _initialise(model: VisionTransformer, seed: int) -> None:
    """Seeded anew and in a fixed order, so runs that share a seed start from the same weights."""
    torch.manual_seed(seed)
    blocks: list[Block] = list(model.blocks)
    layers = [model.patch_embed.proj, model.head]
    layers += [layer for block in blocks for layer in (block.attn.qkv, block.attn.proj)]
    layers += [layer for block in blocks for layer in block.mlp.children()]
    for name in ("cls_token", "pos_embed"):
        nn.init.trunc_normal_(model.get_parameter(name), std=0.02)
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.get_parameter("bias"))


def activations(model: nn.Module) -> dict[str, Activation]:
    """The blocks' activations that have a curve to show, by path. A shared one comes once."""
    return {
        path: module
        for path, module in model.named_modules()
        if path.endswith((".mlp.act", ".mlp.act_fn"))
        and isinstance(module, Activation)
        and module.state_dict()
    }


def activation_state(model: nn.Module) -> dict[str, Tensor]:
    """A copy of their entries of the state dict."""
    return {
        key: value.to("cpu", copy=True)
        for path, module in activations(model).items()
        for key, value in module.state_dict(prefix=f"{path}.").items()
    }


def bare_activations(recipe: Recipe, choice: ActivationChoice) -> nn.Module:
    """A model that has only its activations, under the same paths, as they start."""
    hidden, name = _hidden_width(recipe, choice), "act_fn" if choice.name in GLU_VARIANTS else "act"
    blocks = [
        nn.ModuleDict({"mlp": nn.ModuleDict({name: choice.build(hidden)})})
        for _ in range(1 if choice.is_shared else recipe.depth)
    ]
    return nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
