"""A small transformer trains with the fused blocks as it does with plain ones."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fourier_act as fa

VOCABULARY, LENGTH, WIDTH, STEPS = 16, 8, 32, 80

pytestmark = pytest.mark.slow


class PlainFourier(nn.Module):
    def __init__(self, coefficients):
        super().__init__()
        self.coefficients = coefficients

    def forward(self, x):
        a0, a1, a2, b1, b2 = self.coefficients
        return a0 + a1 * x.cos() + a2 * (2 * x).cos() + b1 * x.sin() + b2 * (2 * x).sin()


class PlainGated(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.gate, self.up, self.down = block.gate_proj, block.up_proj, block.down_proj
        self.drop = block.drop

    def forward(self, x):
        return self.drop(self.down(F.silu(self.gate(x)) * self.up(x)))


class Transformer(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.attentions = nn.ModuleList(
            nn.MultiheadAttention(WIDTH, 2, batch_first=True) for _ in blocks
        )
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        for attention, block in zip(self.attentions, self.blocks, strict=True):
            normed = F.layer_norm(x, (WIDTH,))
            x = x + attention(normed, normed, normed, need_weights=False)[0]
            x = x + block(F.layer_norm(x, (WIDTH,)))
        return self.head(x)


def twins(name, dropout):
    """A model with fused blocks, and its copy made of PyTorch's operators alone."""
    if name == "swiglu":
        blocks = [fa.make_gated_ffn(name, WIDTH, 2 * WIDTH, dropout=dropout) for _ in range(2)]
    else:
        curve = fa.FourierActivation()
        blocks = [fa.FeedForward(WIDTH, 2 * WIDTH, curve, dropout=dropout) for _ in range(2)]
    fused = Transformer(blocks)
    plain = copy.deepcopy(fused)
    plain.blocks = nn.ModuleList(
        PlainGated(block)
        if name == "swiglu"
        else nn.Sequential(block.fc1, PlainFourier(block.act.coefficients), block.drop, block.fc2)
        for block in plain.blocks
    )
    return fused, plain


def train(model, autocast=False):
    """The loss at each step of learning to reverse a sequence."""
    data = torch.randint(
        VOCABULARY, (STEPS, 32, LENGTH), generator=torch.Generator().manual_seed(1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    losses = []
    for tokens in data:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", ["fourier", "swiglu"])
class TestConvergence:
    def test_step_by_step_in_float32(self, backend, name):
        fused, plain = twins(name, 0.0)
        losses = train(fused)
        assert losses[-1] < 0.1 * losses[0]
        torch.testing.assert_close(losses, train(plain), rtol=1e-3, atol=0)
        if name == "fourier":
            learned = fused.blocks[0].act.coefficients
            torch.testing.assert_close(learned, plain.blocks[0][1].coefficients, rtol=0, atol=1e-4)
            assert ((learned - fa.FourierActivation().coefficients).abs() > 1e-3).all()

    def test_on_average_with_dropout_and_autocast(self, backend, name):
        """The masks and the roundings differ, so means over ten steps are compared."""
        fused, plain = (train(model, True).view(-1, 10).mean(1) for model in twins(name, 0.1))
        assert fused[-1] < 0.1 * fused[0]
        torch.testing.assert_close(fused, plain, rtol=0.1, atol=0)
