"""A source's three splits, and their batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fourier_act.study import augment
from fourier_act.study.errors import StudyError
from fourier_act.study.images import Images
from fourier_act.study.processes import Processes
from fourier_act.study.recipes import Recipe
from fourier_act.study.sources import Source

Batch = tuple[Tensor, Tensor]
_SPLIT_SEED = 42  # the published study's, so the same images are held out


class Splits(NamedTuple):
    train: Images
    validation: Images
    test: Images


def split(source: Source, held_out: int) -> Splits:
    """Validation is the same training images for every seed, or with none held out the source's."""
    if source.validation is not None and not held_out:
        return Splits(source.train, source.validation, source.test)
    if not held_out:
        raise StudyError(
            f"{source.name} no longer has the validation folder that the run began with"
        )
    count = len(source.train)
    if held_out >= count:
        raise StudyError(f"cannot hold out {held_out} of {count} training images for validation")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(_SPLIT_SEED)).numpy()
    return Splits(source.train[order[held_out:]], source.train[order[:held_out]], source.test)


@dataclass(frozen=True)
class Loader:
    """Gives one process its share of the batches, normalised and on its device."""

    recipe: Recipe
    processes: Processes
    workers: int = 0
    classes: int = 1000  # only a recipe that mixes images needs it

    def training(self, images: Images, seed: int, epoch: int) -> Iterator[Batch]:
        """Full batches, whose order and augmentation depend on the seed and the epoch alone.

        If the recipe mixes images, each one's label is its share of every class.
        """
        generator = np.random.default_rng([seed, epoch])
        recipe, size = self.recipe, self.recipe.batch_size
        order = generator.permutation(len(images))[: len(images) // size * size].reshape(-1, size)
        noise = generator.random((*order.shape, augment.NOISE_WIDTH))
        ours = np.arange(self.processes.rank, size, self.processes.size)
        # Half a batch on, an image's partner is usually one that this process loads anyway.
        partners = (ours + size // 2) % size if recipe.mixes else ours
        loaded = np.union1d(ours, partners)
        pairs = torch.tensor(
            np.searchsorted(loaded, [ours, partners]), device=self.processes.device
        )
        batches = self._load(_Batches(images, recipe, list(order[:, loaded]), noise[:, loaded]))
        for (batch, labels), rows in zip(batches, torch.from_numpy(noise), strict=True):
            augment.erase(batch, recipe, rows[loaded])
            if recipe.mixes:
                batch, labels = augment.mixed(batch, labels, pairs, recipe, self.classes, rows[0])
            yield batch, labels

    def evaluation(self, images: Images) -> Iterator[Batch]:
        """Each image once, over all the processes."""
        ours = np.arange(self.processes.rank, len(images), self.processes.size)
        size = self.recipe.batch_size // self.processes.size
        indices = [ours[start : start + size] for start in range(0, len(ours), size)]
        return self._load(_Batches(images, self.recipe, indices))

    def _load(self, batches: "_Batches") -> Iterator[Batch]:
        device = self.processes.device
        mean, deviation = (
            255 * torch.tensor(values, device=device).view(-1, 1, 1)
            for values in (self.recipe.mean, self.recipe.deviation)
        )
        for batch in DataLoader(
            batches,
            batch_size=None,
            num_workers=min(self.workers, len(batches)),
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Otherwise it draws from the one that dropout uses.
        ):
            if isinstance(batch, StudyError):
                raise batch
            pixels, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            yield (pixels - mean) / deviation, labels


@dataclass(frozen=True)
class _Batches(Dataset[Batch | StudyError]):
    images: Images
    recipe: Recipe
    indices: list[NDArray[np.int64]]
    noise: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, step: int) -> Batch | StudyError:
        chosen = self.images[self.indices[step]]
        noise = None if self.noise is None else torch.from_numpy(self.noise[step])
        try:
            return augment.pixels(chosen, self.recipe, noise), torch.from_numpy(chosen.labels)
        except StudyError as error:
            return error  # Raised in a worker, its message would be buried in a traceback.
