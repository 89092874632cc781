"""The table that drives the promises: every activation, at its defaults and away from them."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

import fourier_act as fa
from support.oracles import ORACLES, on_base

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
IMAGENET_CURVE = (0.21817653, 0.11933743, -0.42374375, 0.83152562, -0.59184718)


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    label: str = ""
    arguments: dict = field(default_factory=dict)  # of the class
    state: dict = field(default_factory=dict)  # values that training might have reached
    training: bool = False
    base: "Case | None" = None  # of a residual curve

    @property
    def oracle(self):
        return on_base(self.base.oracle, self.base.constants) if self.base else ORACLES[self.name]

    @property
    def learnable(self):
        return self.oracle.learnable + ("omega",) * self.arguments.get("learn_omega", False)

    @property
    def has_channels(self):
        return bool(self.learnable) and self.name != "raf"

    @property
    def has_rows(self):
        return self.name == "abs_relu" or self.arguments.get("input_scaling", False)

    @property
    def constants(self):
        """The oracle's arguments that are not parameters."""
        defaults = self.oracle.defaults
        fixed = [name for name in defaults if name not in self.learnable]
        return {name: self.arguments.get(name, defaults[name]) for name in fixed}

    def build(self, device="cpu", dtype=torch.float32, channels=None, axis=-1):
        """The module. If it can have `channels`, no two of them have the same parameters."""
        placed = {"channels": channels, "axis": axis} if channels and self.has_channels else {}
        base = {"base": self.base.build()} if self.base else {}
        module = class_of(self.name)(**self.arguments, **placed, **base)
        draws = np.random.default_rng(0)
        with torch.no_grad():
            for name, parameter in module.named_parameters():
                if name in self.state:
                    parameter.copy_(torch.tensor(np.resize(self.state[name], parameter.shape)))
                if placed:
                    parameter.mul_(torch.tensor(draws.uniform(0.75, 1, parameter.shape)))
        return module.to(device, dtype).train(self.training)

    def __str__(self):
        return f"{self.name}:{self.label}" if self.label else self.name


def class_of(name):
    if name in ("fourier", "raf"):
        return {"fourier": fa.FourierActivation, "raf": fa.RationalActivation}[name]
    return type(fa.get_activation(name))


def variant(name, label=None, /, *, state=None, training=False, **arguments):
    label = label or ",".join(f"{key}={value}" for key, value in arguments.items())
    return Case(name, label, arguments, state or {}, training)


def series(harmonics, label="", **arguments):
    """Random coefficients: in a fitted curve the high harmonics are too small to show a fault."""
    init = np.random.default_rng(harmonics).normal(size=2 * harmonics + 1).tolist()
    return variant("fourier", f"K={harmonics}{label}", harmonics=harmonics, init=init, **arguments)


def residual(base, harmonics, label="", **arguments):
    base = Case(base) if isinstance(base, str) else base
    return replace(series(harmonics, f"{label},on_{base}", **arguments), base=base)


def ratio(version, m, n):
    """Coefficients of both signs, each of which shapes the curve."""
    draws = np.random.default_rng(m * n)

    def coefficients(powers):
        return draws.choice([-1, 1], len(powers)) * draws.uniform(0.5, 1, len(powers)) / 3.0**powers

    state = {
        "numerator": coefficients(np.arange(m + 1)),
        "denominator": coefficients(np.arange(version != "C", n + 1)),
    }
    return variant("raf", f"{version}({m},{n})", degrees=(m, n), version=version, state=state)


DEFAULTS = [Case(name) for name in ORACLES]
VARIANTS = [
    variant("leaky_relu", slope=-0.3),
    variant("prelu", weight=-1.5),
    variant("abs_relu", alpha=0.6),
    variant("nl_relu", beta=2.5),
    variant("brelu", bound=2.5),
    variant("hexpo", a=1.5, b=0.5, c=0.7, d=3.0),
    variant("ptanh", slope=0.6),
    variant("dis_relu", delta=1.25),
    variant("elu", alpha=2.5),
    variant("celu", alpha=0.3),
    variant("pelu", alpha=1.7, beta=0.4),
    variant("pelu", "floored", state={"alpha": [0.05, 2], "beta": [-1, 0.05, 2]}),
    variant("mpelu", alpha=0.6, beta=2.5),
    variant("mpelu", alpha=-1.5, beta=-0.2),
    variant("felu", alpha=1.8),
    variant("eelu", "training", alpha=0.6, beta=2.5, eps=1.0, training=True),
    variant("pdelu", alpha=1.8),
    variant("preu", alpha=1.4, beta=0.3),
    variant("softexp", alpha=0.3),
    variant("softexp", alpha=-0.3),
    variant("softexp", alpha=1e-6),
    variant("softexp", alpha=-1e-6),
    variant("softexp", "mixed", state={"alpha": [-1e-3, 1e-3, 0, 1e-30, -1e-30, 0.9, -2]}),
    variant("swish", beta=-1.7),
    variant("swish_trainable", beta=0.3),
    variant("snake", alpha=0.07),
    variant("snake", "mixed", state={"alpha": [-2.5, 0, 1e-6, 0.3, 11]}),
    variant("snake_beta", alpha=1.6, beta=-0.9),
    variant("star_relu", scale=0.9, bias=-0.45),
    variant("xielu", alpha_p=2.0, alpha_n=-3.0, beta=0.2, eps=-0.25),
    variant("dyt", alpha=-0.04, weight=1.7, bias=0.3),
    variant("sine", omega=30.0),
    variant("fourier", "imagenet", init=IMAGENET_CURVE),
    series(1, omega=3.0),
    series(2, ",learned_omega", omega=0.7, learn_omega=True),
    series(3, omega=0.3),
    series(21, ",learned_omega", omega=1.3, learn_omega=True),
    series(64),
    residual("gelu", 2),
    residual("gelu_tanh", 4, omega=0.5),
    residual("silu", 1, omega=0.5),
    residual(variant("swish", beta=-1.7), 2, ",learned_omega", omega=0.7, learn_omega=True),
    residual("relu", 2, omega=3.0),
    residual("relu2", 3),
    *[variant("raf", version=version) for version in "BCDN"],
    variant("raf", approx_func="relu"),
    variant("raf", "scaled", input_scaling=True),
    ratio("A", 1, 1),
    ratio("A", 5, 4),
    ratio("B", 2, 3),
    ratio("C", 4, 1),
    ratio("N", 3, 2),
    ratio("B", 7, 8),
    ratio("A", 16, 16),
]
CASES = DEFAULTS + VARIANTS


def pick(*ids):
    by_id = {str(case): case for case in CASES}
    return [by_id[id_] for id_ in ids]


# One of each kind that a loop around a formula must tell apart.
KINDS = pick(
    *("silu", "mpelu", "fourier", "raf", "abs_relu"),
    *("fourier:K=2,on_gelu", "raf:scaled", "eelu:training"),
)
