"""Fit a photograph and solve Poisson's equation with tanh, SIREN and FAct.

`python examples/periodic.py` needs matplotlib, and writes periodic.png.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import fourier_act as fa

# Each makes a network's one activation, for a problem's omega.
ACTIVATIONS = {
    "tanh": lambda omega: nn.Tanh(),
    "FAct from GELU": lambda omega: fa.FourierActivation(),
    "SIREN": lambda omega: fa.Sine(omega),
    "FAct from sine": lambda omega: fa.FourierActivation(omega=omega, init="sine"),
}
SIDE = 64
GRID = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2)


def network(name, omega, width):
    """Three hidden layers. Those that start as a sine get SIREN's weights, the others Glorot's."""
    layers = [nn.Linear(*sizes) for sizes in pairwise([2, width, width, width, 1])]
    for layer in layers:
        if name in ("SIREN", "FAct from sine"):
            bound = 1 / 2 if layer is layers[0] else math.sqrt(6 / width) / omega
            nn.init.uniform_(layer.weight, -bound, bound)
        else:
            nn.init.xavier_uniform_(layer.weight)
    activation = ACTIVATIONS[name](omega)
    return nn.Sequential(*[each for layer in layers for each in (layer, activation)][:-1])


class Photograph(nn.Module):
    """From a pixel's place to its brightness."""

    omega, width, adam_steps, lbfgs_steps = 30, 64, 600, 0
    rates = (3e-2, 3e-2, 3e-3, 3e-3)  # the best for each activation, as bench/periodic.py found

    def __init__(self, name):
        super().__init__()
        self.net = network(name, self.omega, self.width)
        with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as file:
            pixels = np.array(file.convert("L").crop((0, 0, 512, 512)).resize((SIDE, SIDE)))
        self.exact = torch.tensor(pixels).flatten() / 127.5 - 1

    def forward(self, points):
        return self.net(points)[:, 0]

    def loss(self):
        return (self(GRID) - self.exact).square().mean()


class Poisson(nn.Module):
    """u_xx + u_yy = f on a square, and u = 0 on its edge. The network sees f, and never u."""

    omega, width, adam_steps, lbfgs_steps = 5, 32, 300, 500
    rates = (3e-4, 3e-2, 3e-4, 1e-2)

    def __init__(self, name):
        super().__init__()
        self.net = network(name, self.omega, self.width)
        self.points = 2 * torch.quasirandom.SobolEngine(2).draw(1024) - 1
        self.source = laplacian(curved_front, self.points).detach()
        self.exact = curved_front(GRID)

    def forward(self, points):
        return zero_on_the_edge(points) * self.net(points)[:, 0]

    def loss(self):
        return (laplacian(self, self.points) - self.source).square().mean()


def zero_on_the_edge(points):
    x, y = points.unbind(1)
    return (1 - x * x) * (1 - y * y)


def curved_front(points):
    """The solution. It is no sum of a few waves, which would favour the periodic networks."""
    x, y = points.unbind(1)
    front = 6 * (y - x * x + 0.3)
    return zero_on_the_edge(points) * front / (1 + front * front).sqrt()


def laplacian(function, points):
    def gradient(values):
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

    points = points.detach().requires_grad_()
    slopes = gradient(function(points))
    return gradient(slopes[:, 0])[:, 0] + gradient(slopes[:, 1])[:, 1]


def trained(problem, name, rate, seed):
    """By Adam, whose rate falls along a cosine, and then by L-BFGS if the problem asks for it."""
    torch.manual_seed(seed)
    model = problem(name)

    def evaluate():
        model.zero_grad()
        loss = model.loss()
        loss.backward()
        return loss

    adam = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, model.adam_steps)
    for _ in range(model.adam_steps):
        adam.step(evaluate)
        schedule.step()
    if model.lbfgs_steps:
        options = {"history_size": 50, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        torch.optim.LBFGS(model.parameters(), max_iter=model.lbfgs_steps, **options).step(evaluate)
    return model


@torch.no_grad()
def error(model):
    """On the grid, as a share of the exact answer's norm."""
    return ((model(GRID) - model.exact).norm() / model.exact.norm()).item()


@torch.no_grad()
def draw(photographs, solutions, path):
    """Each is a trained model for each activation's name."""
    figure = Figure(figsize=(11, 4.9), layout="constrained")
    top, bottom = figure.subplots(2, 1 + len(ACTIVATIONS), subplot_kw={"xticks": [], "yticks": []})

    def show(panel, values, title, **style):
        panel.set_title(title, fontsize=10)
        return panel.imshow(values.view(SIDE, SIDE).numpy(), **style)

    grey = {"cmap": "gray", "vmin": -1, "vmax": 1}
    show(top[0], photographs["tanh"].exact, "The photograph", **grey)
    for panel, (name, model) in zip(top[1:], photographs.items(), strict=True):
        show(panel, model(GRID), f"{name}: error {error(model):.2g}", **grey)
    show(bottom[0], solutions["tanh"].exact, "The equation's solution", cmap="RdBu_r")
    for panel, (name, model) in zip(bottom[1:], solutions.items(), strict=True):
        gaps = (model(GRID) - model.exact).abs().clamp(min=1e-5)
        title = f"{name}: error {error(model):.2g}"
        shown = show(panel, gaps, title, cmap="magma", norm="log", vmin=1e-5, vmax=1e-2)
    figure.colorbar(shown, ax=bottom[-1], label="Distance from the solution", shrink=0.9)
    figure.savefig(path, dpi=90)


def main(path="periodic.png"):
    models = {Photograph: {}, Poisson: {}}
    for problem, by_name in models.items():
        for name, rate in zip(ACTIVATIONS, problem.rates, strict=True):
            by_name[name] = trained(problem, name, rate, seed=1)
            print(f"{problem.__name__}, {name}: error {error(by_name[name]):.2g}", flush=True)
    draw(models[Photograph], models[Poisson], path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
