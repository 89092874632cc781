"""From stored images to a batch, with the recipe's augmentation.

Each image's randomness is its own row of `noise`, so it does not depend on who loads the image.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from timm.data.mixup import Mixup
from timm.data.random_erasing import RandomErasing
from timm.data.transforms_factory import transforms_imagenet_eval, transforms_imagenet_train
from torch import Tensor

from fourier_act.study.images import Images
from fourier_act.study.recipes import Recipe

NOISE_WIDTH = 6  # uniform numbers from 0 to 1 for each image
_CROP, _ERASING, _MIXING = range(3)  # those that seed timm


def pixels(images: Images, recipe: Recipe, noise: Tensor | None) -> Tensor:
    """Shape (count, channels, size, size), from 0 to 255. Without noise, as for evaluation."""
    if recipe.augmentation == "resized-crop":
        return _centred(images, recipe, 0.875) if noise is None else _cropped(images, recipe, noise)
    if images.items.shape[1:] == (recipe.size, recipe.size) and recipe.channels == 1:
        batch = torch.tensor(images.items).unsqueeze(1)
    else:
        batch = _centred(images, recipe, 1.0)
    if noise is None:
        return batch
    return shift_and_flip(batch, noise) if recipe.augmentation == "shift" else affine(batch, noise)


def shift_and_flip(batch: Tensor, noise: Tensor, padding: int = 2) -> Tensor:
    """Pad with black, crop back to size at a random place, and mirror half of the images."""
    size = batch.shape[-1]
    crops = F.pad(batch, (padding,) * 4).unfold(2, size, 1).unfold(3, size, 1)
    top, left = (noise[:, :2] * (2 * padding + 1)).long().T
    chosen = crops[torch.arange(len(batch)), :, top, left]
    return torch.where(noise[:, 2, None, None, None] < 0.5, chosen.flip(-1), chosen)


def affine(batch: Tensor, noise: Tensor, amount: float = 0.1) -> Tensor:
    """Each image turned, stretched and shifted a little."""
    maps = torch.eye(2, 3) + amount * (2 * noise.float().view(-1, 2, 3) - 1)
    grid = F.affine_grid(maps, list(batch.shape), align_corners=False)
    return F.grid_sample(batch.float(), grid, align_corners=False)


def erase(batch: Tensor, recipe: Recipe, noise: Tensor) -> None:
    """In some images of a normalised batch, set a rectangle to the mean colour."""
    if recipe.erasing:
        erasing = RandomErasing(recipe.erasing, device=batch.device)
        for image, number in zip(batch, noise[:, _ERASING].tolist(), strict=True):
            with _seeded(number):
                erasing(image)


def mixed(
    batch: Tensor, labels: Tensor, pairs: Tensor, recipe: Recipe, classes: int, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """An image and its share of each class, for each column of `pairs`, which indexes the batch.

    All pairs are mixed alike, by this one row of noise.
    """
    mixup = Mixup(recipe.mixup, recipe.cutmix, label_smoothing=0.0, num_classes=classes)  # type: ignore[no-untyped-call]
    first, second = pairs
    order = torch.cat([first, second.flip(0)])  # timm mixes a batch with its reverse
    with _seeded(noise[_MIXING].item()):
        images, shares = mixup(batch[order], labels[order])
    return images[: len(first)], shares[: len(first)]


def _mode(recipe: Recipe) -> str:
    return "L" if recipe.channels == 1 else "RGB"


def _centred(images: Images, recipe: Recipe, share: float) -> Tensor:
    transform = transforms_imagenet_eval(
        recipe.size, crop_pct=share, interpolation="bilinear", normalize=False
    )
    return torch.stack([transform(images.picture(i, _mode(recipe))) for i in range(len(images))])


def _cropped(images: Images, recipe: Recipe, noise: Tensor) -> Tensor:
    transform = transforms_imagenet_train(
        recipe.size,
        scale=recipe.crop_scale,
        color_jitter=0.0,
        auto_augment="rand-n{}-m{}".format(*recipe.rand_augment) if recipe.rand_augment else None,
        interpolation="bilinear",
        mean=recipe.mean,  # which fills what RandAugment uncovers
        normalize=False,
    )
    crops = []
    for index, number in enumerate(noise[:, _CROP].tolist()):
        with _seeded(number):
            crops.append(transform(images.picture(index, _mode(recipe))))
    return torch.stack(crops)


@contextmanager
def _seeded(number: float) -> Iterator[None]:
    """timm draws from the global generators, and dropout must not notice that it did."""
    seed, python_state, numpy_state = int(number * 2**53), random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(random.getrandbits(63))
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
