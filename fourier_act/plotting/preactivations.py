"""Where the activations' inputs fall, from one pass that leaves no mark on the model."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fourier_act.contract.formulas.plain import normalise_rows
from fourier_act.contract.op import ROWS_SCALED, Op
from fourier_act.curves.curve import Array
from fourier_act.ops.distributed import local_part
from fourier_act.plotting.learned import Learned

Batch = Tensor | Sequence[Any] | Mapping[str, Any]

_SCALED = Op("identity", rows=ROWS_SCALED)
_MOST_VALUES = 20_000  # from one call
# An integer buffer with more elements than this holds quantised weights, which a pass only reads.
_LARGEST_COUNTER = 2**20


class Sample:
    """Values from an activation's calls, each weighted by the number that it stands for."""

    def __init__(self) -> None:
        self.values: Array = np.empty(0)
        self.weights: Array = np.empty(0)
        self._generator = np.random.default_rng(0)

    def add(self, x: Tensor) -> None:
        flat, count = x.reshape(-1), x.numel()
        if count > _MOST_VALUES:
            flat = flat[torch.from_numpy(self._generator.integers(count, size=_MOST_VALUES))]
        finite = flat[flat.isfinite()].cpu().double().numpy()
        self.values = np.append(self.values, finite)
        self.weights = np.append(self.weights, np.full(len(finite), count / max(len(flat), 1)))

    def share_within(self, bound: float) -> float:
        return float(np.average(np.abs(self.values) <= bound, weights=self.weights))

    def bound(self, share: float) -> float:
        """The magnitude that this share of the values stays within."""
        order = np.abs(self.values).argsort()
        total = self.weights[order].cumsum()
        return float(abs(self.values[order[total.searchsorted(share * total[-1])]]))


def record(
    model: nn.Module, inputs: Batch, found: Mapping[Learned, Sequence[nn.Module]]
) -> dict[Learned, Sample]:
    """Of those that the batch reaches. A fused block calls an activation that has a hook."""
    if isinstance(model, DistributedDataParallel):  # whose pass would wait for the other ranks
        model = model.module
    samples = {each: Sample() for each in found}
    with ExitStack() as stack, _in_eval_mode(model), _own_buffers(model), _own_randomness(model):
        for each, modules in found.items():
            for module in modules:
                hook = partial(_note, samples[each])
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        # Compiled code would not notice the hooks.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            if isinstance(inputs, Mapping):
                model(**inputs)
            else:
                model(*([inputs] if isinstance(inputs, Tensor) else inputs))
    return {each: sample for each, sample in samples.items() if sample.values.size}


def _note(sample: Sample, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
    if x is not None:
        for part in x.unbind() if x.is_nested else [local_part(x)]:
            is_scaled = getattr(module, "input_scaling", False) and part.numel()
            sample.add(normalise_rows(_SCALED, part.float()) if is_scaled else part)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """By the flags alone, as a module's own `train` may do more, such as merge its weights."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _own_buffers(model: nn.Module) -> Iterator[None]:
    """The pass gets copies, since observers and caches change theirs in eval mode too."""
    originals: list[tuple[nn.Module, str, object]] = []
    try:
        for module in model.modules():
            buffers = list(module.named_buffers(recurse=False, remove_duplicate=False))
            # A cache's length, kept beside it, has to go back with it.
            numbers = [each for each in vars(module).items() if type(each[1]) in (int, float)]
            if buffers:
                originals += [(module, name, value) for name, value in (*buffers, *numbers)]
            for name, buffer in buffers:
                if buffer.is_floating_point() or buffer.numel() <= _LARGEST_COUNTER:
                    setattr(module, name, buffer.clone())
        yield
    finally:
        for module, name, original in originals:
            setattr(module, name, original)


@contextmanager
def _own_randomness(model: nn.Module) -> Iterator[None]:
    devices = {each.device for each in model.parameters() if not (each.is_cpu or each.is_meta)}
    kind = next((device.type for device in devices), "cuda")
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(list(devices), device_type=kind):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
