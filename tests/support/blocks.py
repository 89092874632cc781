"""Oracles and probes for the feed-forward blocks."""

import warnings

import torch
from torch import nn

import fourier_act as fa
from fourier_act.modules.mlp import apply_dropout as dropout
from fourier_act.modules.mlp import packed_feed_forward

HIDDEN, WIDE = 6, 20
BLOCKS = [fa.FeedForward, fa.GatedFFN]


class Packed(nn.Module):
    """A gated block with one projection for both halves, the gate last."""

    def __init__(self, hidden, wide, activation, recompute=False, **arguments):
        super().__init__()
        narrow = fa.FeedForward(hidden, wide, activation, **arguments)
        self.gate_up_proj = fa.FeedForward(hidden, 2 * wide, **arguments).fc1
        self.act, self.down_proj, self.drop = narrow.act, narrow.fc2, narrow.drop
        self.recompute = recompute

    def forward(self, x):
        layers = self.gate_up_proj, self.act, self.down_proj, self.drop
        return packed_feed_forward(x, *layers, gate_first=False, recompute=self.recompute)


class LoRA(nn.Module):
    """One that the blocks do not know, and so call."""

    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.base, self.drop = base.requires_grad_(False), nn.Dropout(dropout)
        self.out_features = base.weight.shape[0]
        self.weight, self.bias = base.weight, base.bias
        placement = {"device": base.weight.device, "dtype": base.weight.dtype}
        self.a = nn.Linear(base.weight.shape[1], 2, False, **placement)
        self.b = nn.Linear(2, base.weight.shape[0], False, **placement)

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.drop(x)))


class Frozen(nn.Linear):
    """Stands for a quantised layer: the block cannot multiply by its weight, and has to call it."""

    rowwise = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.requires_grad_(False)

    def forward(self, x):
        return nn.functional.linear(x.tanh(), self.weight, self.bias)


def with_lora(block, name="default", **options):
    """PEFT's, on each projection. The activation's parameters go on training."""
    import peft

    defaults = {"r": 2, "lora_alpha": 3, "target_modules": projection_names(block)}
    config = peft.LoraConfig(**{**defaults, "init_lora_weights": False, **options})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peft.inject_adapter_in_model(config, block, name)
    getattr(block, activation_name(block)).requires_grad_()
    return block


def make(kind, activation="gelu", device=None, **arguments):
    arguments = {"bias": True, "dtype": torch.float64, **arguments}
    return kind(HIDDEN, WIDE, activation, device=device, **arguments)


def tokens(device=None, shape=(2, 5), dtype=torch.float64):
    return torch.randn(*shape, HIDDEN, device=device, dtype=dtype, requires_grad=True)


def projection_names(block):
    if isinstance(block, Packed):
        return ["gate_up_proj", "down_proj"]
    gated = isinstance(block, fa.GatedFFN)
    return ["gate_proj", "up_proj", "down_proj"] if gated else ["fc1", "fc2"]


def activation_name(block):
    return "act_fn" if isinstance(block, fa.GatedFFN) else "act"


def layer_by_layer(block, x):
    """The block's formula with each layer called, and the mask that the next seed gives."""

    def drop(tensor):
        if type(block.drop) is not nn.Dropout:
            return block.drop(tensor)
        rate = block.drop.p if block.drop.training else 0.0
        return tensor * dropout(torch.ones_like(tensor), rate)

    if isinstance(block, Packed):
        up, gate = block.gate_up_proj(x).chunk(2, -1)
        return drop(block.down_proj(block.act(gate) * up))
    if isinstance(block, fa.GatedFFN):
        return drop(block.down_proj(block.act_fn(block.gate_proj(x)) * block.up_proj(x)))
    return block.fc2(drop(block.act(block.fc1(x))))


def results(function, x, block, seed=1):
    """The output, then the gradient of each input and parameter that has one."""
    torch.manual_seed(seed)
    output = function(x)
    inputs = [tensor for tensor in (x, *block.parameters()) if tensor.requires_grad]
    upstream = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape)
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def assert_follows_layers(block, x, function=None, **tolerances):
    expected = results(lambda x: layer_by_layer(block, x), x, block)
    torch.testing.assert_close(
        results(block if function is None else function, x, block), expected, **tolerances
    )


def kept_tensors(function, *inputs):
    """What a call saves for backward, one tensor for each storage."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function(*inputs)
    return list(kept.values())


def count_kept_wide(function, x):
    """How many tensors of the intermediate size a call keeps."""
    size = x.numel() // HIDDEN * WIDE
    assert size != HIDDEN * WIDE, "the weights would be counted too"
    return sum(tensor.numel() == size for tensor in kept_tensors(function, x))


def expected_kept(block):
    return 2 if isinstance(block, fa.GatedFFN) else 1
