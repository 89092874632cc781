"""Inputs that are the same for every backend."""

import numpy as np
import torch

LARGEST = 65504
FARTHEST = 1e37


def wide_range(dtype, reach=LARGEST):
    """2048 points: dense where curves bend and where e^x overflows, and out to `reach`."""
    draws = np.random.default_rng(1)

    def spread(bound, count):
        return (np.arange(count) + draws.random(count)) * (2 * bound / count) - bound

    sizes = np.concatenate(
        [[0, 1e-45, 1e-38, 1e-20, 0.05, 1, 3, 6, 10, 20, 128], np.geomspace(1e-8, reach, 245)]
    )
    x = torch.tensor(np.concatenate([spread(4, 512), spread(24, 512), spread(128, 512)]))
    x = torch.cat([x, torch.tensor(sizes), -torch.tensor(sizes)]).to(dtype)
    return torch.where(x.double().abs() > reach, x.nextafter(torch.zeros_like(x)), x)


def far_range(dtype):
    """512 points of both signs, from 100 out to FARTHEST."""
    sizes = torch.tensor(np.geomspace(100, FARTHEST, 256)).to(dtype)
    sizes = torch.where(sizes.double() > FARTHEST, sizes.nextafter(sizes.new_zeros(())), sizes)
    return torch.cat([sizes, -sizes])


def normal(shape, dtype=torch.float32, device="cpu", seed=2):
    values = 1.5 * np.random.default_rng(seed).normal(size=shape)
    return torch.tensor(values).to(device, dtype)


def upstream(shape, dtype=torch.float32, device="cpu"):
    """Gradients of either sign and of sizes from 1 to 2, so that every term counts."""
    draws = np.random.default_rng(3)
    values = draws.choice([-1, 1], shape) * draws.uniform(1, 2, shape)
    return torch.tensor(values).to(device, dtype)
