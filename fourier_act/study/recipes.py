"""The presets: the size of a model, and how it is trained."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Plain data that is kept as JSON in a run folder, and checked when it is read back."""

    model_config = ConfigDict(frozen=True, extra="forbid")


# ImageNet's, by the number of channels.
_MEANS = {1: (0.449,), 3: (0.485, 0.456, 0.406)}
_DEVIATIONS = {1: (0.226,), 3: (0.229, 0.224, 0.225)}


class Recipe(Record):
    """A run folder that lacks a field gets its default, so no default may ever change."""

    width: int
    depth: int
    heads: int
    size: int  # an image's height and width
    patch: int
    mean: tuple[float, ...]  # for each channel, of pixels from 0 to 1
    deviation: tuple[float, ...]
    augmentation: Literal["affine", "shift", "resized-crop"]
    validation: int  # training images to hold out
    epochs: int = 100
    batch_size: int = 256
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    dropout: float = 0.1
    label_smoothing: float = 0.1
    warm_up: float = 0.05  # the share of all steps over which the learning rate rises
    final_rate: float = 0.01  # the share of the learning rate at which its cosine ends
    # For a resized crop: the share of the image that it covers, and RandAugment after it.
    crop_scale: tuple[float, float] = (0.5, 1.0)
    rand_augment: tuple[int, int] | None = None  # the number of operations, and their magnitude
    erasing: float = 0.0  # the share of images from which a rectangle is erased
    # The alphas of their beta distributions, or 0 for none. A batch gets one of the two.
    mixup: float = 0.0
    cutmix: float = 0.0

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def channels(self) -> int:
        return len(self.mean)

    def with_channels(self, channels: int) -> "Recipe":
        if channels == self.channels:
            return self
        return self.model_copy(
            update={"mean": _MEANS[channels], "deviation": _DEVIATIONS[channels]}
        )


def _imagenet(width: int, depth: int, heads: int, **changes: Any) -> Recipe:
    return Recipe(
        width=width,
        depth=depth,
        heads=heads,
        size=224,
        patch=16,
        mean=_MEANS[3],
        deviation=_DEVIATIONS[3],
        augmentation="resized-crop",
        validation=10_000,
        **changes,
    )


PRESETS = {
    "digits": Recipe(
        width=64,
        depth=2,
        heads=4,
        size=8,
        patch=4,
        mean=(0.0,),
        deviation=(1.0,),
        augmentation="affine",
        validation=100,
        epochs=60,
        batch_size=64,
        learning_rate=2e-3,
        dropout=0.0,
    ),
    "vit-100k": Recipe(
        width=64,
        depth=2,
        heads=4,
        size=28,
        patch=4,
        mean=(0.2860,),
        deviation=(0.3530,),
        augmentation="shift",
        validation=5_000,
    ),
    "vit-3m": _imagenet(192, 6, 6),
    "vit-22m": _imagenet(384, 12, 6, batch_size=512),
    "vit-304m": _imagenet(
        1024,
        24,
        16,
        batch_size=64,
        learning_rate=1e-4,
        warm_up=0.02,
        crop_scale=(0.08, 1.0),
        rand_augment=(2, 9),
        erasing=0.25,
        mixup=0.8,
        cutmix=1.0,
    ),
}
