"""The activations in data/traced-0.1.pt. Release 0.1 wrote that file, by running this one."""

import sys

import torch

import fourier_act as fa

p = fa.primitives


@fa.activation(alpha=fa.Learnable(1.5))
def snake(x, alpha):
    return x + p.sin(alpha * x) ** 2 / alpha


@fa.activation(alpha=0.5)
def isru(x, alpha):
    return 0.3 * x / p.sqrt(1 + alpha * x * x) * p.sigmoid(x) - abs(x - 1) ** 5 / 700


@fa.activation(top=fa.Learnable(2.0))
def clipped(x, top):
    return p.clip(x, -1, top) + p.minimum(p.maximum(2 * x, 0), 3) * p.clip(x, 0.5, 1)


@fa.activation(alpha=1.0, slope_formula=lambda x, alpha: p.where(x > 0, 1, alpha * p.exp(x)))
def my_elu(x, alpha):
    return p.where(x > 0, x, alpha * p.expm1(p.negative_part(x)))


@fa.activation()
def mixed(x):
    inner = p.where((x > 1) | (x == 0), p.log(1 + x * x), p.log1p(abs(x)) * p.normal_cdf(x))
    return inner + p.atan(x) * p.tanh(x) + p.polynomial(p.cos(x), (1, 0.5, -2))


@fa.activation(scale=fa.Learnable(2.0))
def noisy(x, scale, noise):
    return scale * x * x if noise is None else x * x * (scale + 1e-9 * noise.per_element)


if __name__ == "__main__":
    layers = [snake.module(3), isru.module(), clipped.module(), my_elu.module(), mixed.module()]
    layers += [noisy.module(), noisy.module().eval()]
    models = [torch.fx.symbolic_trace(torch.nn.Sequential(layer)) for layer in layers]
    x = torch.linspace(-3, 3, 12).view(4, 3)
    with fa.use_backend("reference"), torch.no_grad():
        torch.save({"models": models, "x": x, "outputs": [m(x) for m in models]}, sys.argv[1])
