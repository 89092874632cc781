"""The training loop, and evaluation."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fourier_act.study.data import Loader, Splits
from fourier_act.study.errors import StudyError
from fourier_act.study.images import Images
from fourier_act.study.model import activation_state, activations
from fourier_act.study.recipes import Recipe
from fourier_act.study.runs import Checkpoint, Epoch, Result, Score, State, best_epoch
from fourier_act.study.settings import Settings, single_curve


def rate_factor(recipe: Recipe, steps: int, step: int) -> float:
    """The share of the learning rate at this step: a linear warm-up, then a cosine."""
    warm_up = round(recipe.warm_up * steps)
    if step < warm_up:
        return (step + 1) / warm_up
    cosine = math.cos(math.pi * (step - warm_up) / (steps - warm_up))
    return recipe.final_rate + (1 - recipe.final_rate) * (1 + cosine) / 2


class Trainer:
    """An epoch's randomness comes from its number, so a checkpoint needs no generator's state."""

    def __init__(self, model: nn.Module, settings: Settings, loader: Loader) -> None:
        self.settings, self.recipe = settings, settings.recipe
        self.loader, self.processes = loader, loader.processes
        self.model = model.to(self.processes.device)
        self.optimizer = torch.optim.AdamW(
            model.parameters(),
            self.recipe.learning_rate,
            weight_decay=self.recipe.weight_decay,
            fused=True,
        )
        self.synchronised = self.model if self.processes.size == 1 else self._distributed()

    def fit(
        self,
        train: Images,
        validation: Images,
        checkpoint: Checkpoint | None = None,
        on_step: Callable[[], object] = lambda: None,
    ) -> Iterator[Checkpoint]:
        """Yields after each epoch. A checkpoint's `last` is live: save it before the next."""
        history: list[Epoch] = []
        log: dict[int, State] = {}
        if checkpoint is not None:
            history, best = list(checkpoint.history), checkpoint.best
            log = dict(checkpoint.activations or {})
            self.model.load_state_dict(checkpoint.last)
            self.optimizer.load_state_dict(checkpoint.optimizer)
        while len(history) < self.recipe.epochs:
            history.append(self._epoch(len(history) + 1, train, validation, on_step))
            last = self.model.state_dict()
            if best_epoch(history) is history[-1]:
                best = copy.deepcopy(last)
            if history[-1].coefficients is None and (state := activation_state(self.model)):
                log[len(history)] = state
            yield Checkpoint(list(history), last, best, self.optimizer.state_dict(), dict(log))

    def step(self, images: Tensor, labels: Tensor) -> Tensor:
        """One update. Returns the batch's summed loss, correct answers and images."""
        self.optimizer.zero_grad()
        loss, tally = self._loss(self.synchronised, images, labels)
        # DDP averages over the processes, whose shares of a batch may differ by an image.
        torch.autograd.backward(loss * (self.processes.size / self.recipe.batch_size))
        self.optimizer.step()
        return tally

    @torch.no_grad()
    def evaluate(self, images: Images) -> Score:
        self.model.eval()
        batches = self.loader.evaluation(images)
        return self._score(self._loss(self.model, *batch)[1] for batch in batches)

    def test(self, splits: Splits, checkpoint: Checkpoint) -> Result:
        self.model.load_state_dict(checkpoint.last)
        last = self.evaluate(splits.test)
        self.model.load_state_dict(checkpoint.best)
        return Result(
            best=self.evaluate(splits.test),
            last=last,
            best_epoch=best_epoch(checkpoint.history).epoch,
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            test_digest=splits.test.digest(),
        )

    def _epoch(
        self, epoch: int, train: Images, validation: Images, on_step: Callable[[], object]
    ) -> Epoch:
        # The last entry sets dropout's stream apart from the loader's, and from other processes'.
        streams = np.random.SeedSequence([self.settings.seed, epoch, 1 + self.processes.rank])
        torch.manual_seed(int(streams.generate_state(1)[0]))
        self.model.train()
        steps = len(train) // self.recipe.batch_size
        tallies, waited = [], 0.0
        started = asked = time.perf_counter()
        batches = self.loader.training(train, self.settings.seed, epoch)
        for step, batch in enumerate(batches, (epoch - 1) * steps):
            waited += time.perf_counter() - asked
            factor = rate_factor(self.recipe, self.recipe.epochs * steps, step)
            self.optimizer.param_groups[0]["lr"] = rate = self.recipe.learning_rate * factor
            tallies.append(self.step(*batch))
            on_step()
            asked = time.perf_counter()
        trained = self._score(tallies)
        seconds = time.perf_counter() - started
        validated = self.evaluate(validation)
        if not math.isfinite(trained.loss + validated.loss):
            raise StudyError(f"the loss is not finite in epoch {epoch}; try a lower learning rate")
        curve = single_curve(next(iter(activations(self.model).values()), None))
        return Epoch(
            epoch=epoch,
            train=trained,
            validation=validated,
            learning_rate=rate,
            coefficients=None if curve is None else tuple(curve.coefficients.tolist()),
            seconds=round(seconds, 4),
            data_seconds=round(waited, 4),
        )

    def _loss(self, model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        reduced = self.settings.precision == "bfloat16"
        with torch.autocast(images.device.type, torch.bfloat16, enabled=reduced):
            logits = model(images).float()
        loss = F.cross_entropy(
            logits, labels, reduction="sum", label_smoothing=self.recipe.label_smoothing
        )
        answers = labels.argmax(1) if labels.dim() == 2 else labels  # of a mix, its larger part
        correct = (logits.argmax(1) == answers).sum()
        return loss, torch.stack([loss.detach(), correct, torch.full_like(correct, len(labels))])

    def _score(self, tallies: Iterable[Tensor]) -> Score:
        nothing = torch.zeros(3, device=self.processes.device)
        loss, correct, images = self.processes.total(sum(tallies, nothing))
        return Score(loss=loss / images, accuracy=correct / images, images=round(images))

    def _distributed(self) -> nn.Module:
        model = DistributedDataParallel(self.model)
        # DDP regroups the gradients after its first backward, which changes how their sums round.
        # With that done now, a resumed run's first step is like any other.
        shape = (2, self.recipe.channels, self.recipe.size, self.recipe.size)
        model(torch.zeros(shape, device=self.processes.device)).sum().backward()
        return model
