"""A run's learnable activations, epoch by epoch."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fourier_act.curves.curve import Array, Curve
from fourier_act.plotting.learned import Learned, find_learned
from fourier_act.study import runs
from fourier_act.study.model import activation_state, activations, bare_activations
from fourier_act.study.runs import Run, State
from fourier_act.study.settings import module_of


@dataclass(frozen=True)
class Progress:
    model: nn.Module  # the activations alone, into which a state is loaded
    states: dict[int, State]  # by epoch, from 0 for the start

    @property
    def epochs(self) -> int:
        return max(self.states)

    def at(self, epoch: int) -> list[Learned]:
        return self.of(self.states[epoch])

    def of(self, state: State) -> list[Learned]:
        """`state` may be the whole model's."""
        self.model.load_state_dict({key: state[key] for key in self.states[0]})
        return list(find_learned(self.model, self.states[0]))

    def in_checkpoint(self, path: Path) -> list[Learned]:
        with runs.reading(path) as content:
            return self.of(content["last"] if path.name == runs.RESUME else content)

    def parameters(self) -> dict[str, Array]:
        """Each one's value by epoch, as the mean over blocks and channels."""
        columns = defaultdict(list)
        for path, module in activations(self.model).items():
            for name, _ in module.named_parameters():
                history = np.array(
                    [each[f"{path}.{name}"].numpy() for each in self.states.values()]
                )
                names = _names(name, history.shape[-1])
                means = history.reshape(len(history), -1, len(names)).mean(1, dtype=np.float64)
                for each, column in zip(names, means.T, strict=True):
                    columns[each].append(column)
        return {name: np.mean(blocks, 0) for name, blocks in columns.items()}


def _names(parameter: str, width: int) -> list[str]:
    """Of the numbers that one channel has in this parameter."""
    if parameter.endswith("coefficients"):
        return Curve(np.zeros(width), 1.0).names
    if parameter.endswith(("numerator", "denominator")):
        return [f"{parameter}[{index}]" for index in range(width)]
    return [parameter]


def read_progress(run: Run) -> Progress | None:
    """None if its activation has no curve to learn."""
    settings = run.settings()
    with torch.random.fork_rng([]):  # Maxout has random weights.
        model = bare_activations(settings.recipe, settings.activation)
    if not activations(model):
        return None
    progress = Progress(model, {0: activation_state(model)})
    if curves := run.curves():
        (path,) = activations(model)
        for epoch, curve in enumerate(curves):
            progress.states[epoch] = module_of(curve).state_dict(prefix=f"{path}.")
    elif (run.folder / runs.ACTIVATIONS).exists():
        _add_states(progress, run.folder / runs.ACTIVATIONS)
    elif (run.folder / runs.LAST).exists():  # Release 0.1 logged only Fourier curves.
        _add_states(progress, run.folder / runs.LAST, len(run.history()))
    return progress


def _add_states(progress: Progress, path: Path, only_epoch: int | None = None) -> None:
    with runs.reading(path) as content:
        for epoch, state in sorted(
            (content if only_epoch is None else {only_epoch: content}).items()
        ):
            kept = {key: state[key] for key in progress.states[0]}
            progress.model.load_state_dict(kept)  # which checks their shapes
            progress.states.setdefault(int(epoch), kept)
