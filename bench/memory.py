"""What a contender keeps for backward, and the peak of a training step."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from bench import machine
from bench.case import Case, Contender


def kept_for_backward(case: Case, contender: Contender) -> tuple[int, int]:
    """Bytes, and full-size tensors. A storage counts once and whole, and parameters not at all."""
    saved: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = detached = tensor.detach()
        return detached

    with contender.running(), torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        contender.call(*case.inputs)
    for parameter in contender.parameters:
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    sizes = [(each.untyped_storage().nbytes(), each.element_size()) for each in saved.values()]
    return (
        sum(size for size, _ in sizes),
        sum(size // element // case.elements for size, element in sizes),
    )


def peak_of_step(case: Case, contender: Contender) -> int:
    """The most bytes that both passes add to the batch, the weights and their gradients."""
    for parameter in contender.parameters:
        if parameter.requires_grad and torch.is_grad_enabled():
            parameter.grad = torch.zeros_like(parameter)

    def run() -> None:
        output = contender.call(*case.inputs)
        if output.requires_grad:
            output.backward(case.upstream)

    with contender.running():
        peak = _on_gpu(run) if machine.GPU else _on_cpu(run)
    case.clear_gradients(contender)
    return peak


def _on_gpu(run: Callable[[], None]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def _on_cpu(run: Callable[[], None]) -> int:
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events)))
