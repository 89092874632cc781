"""Before a case is timed: each contender runs as it claims to, and twins give the same results."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import Node

import fourier_act as fa
from bench import machine
from bench.case import Case, Contender
from fourier_act.contract.formulas import plain

# Of the whole tensor's norm. An eager peer rounds to 16 bits after every operator.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.1}
# Dropout of 0.1 adds 5% to a norm.
NORM_TOLERANCE = 0.025


def check(case: Case) -> None:
    """Twins agree in value and every gradient; or with noise, in evaluation mode and in norm."""
    trained: dict[str, tuple[Contender, dict[str, Tensor]]] = {}
    evaluated: dict[str, tuple[Contender, dict[str, Tensor]]] = {}
    for contender in case.contenders:
        found = _results(case, contender)
        if not case.random:
            _compare(trained, contender, found, TOLERANCE[case.dtype])
            continue
        large = {name: tensor for name, tensor in found.items() if "parameter" not in name}
        norms = {f"the norm of {name}": tensor.double().norm() for name, tensor in large.items()}
        _compare(trained, contender, norms, NORM_TOLERANCE)
        if not contender.compiled:  # It is an eager peer's module, and would be compiled again.
            contender.module.eval()
            _compare(evaluated, contender, _results(case, contender), TOLERANCE[case.dtype])
            contender.module.train()


def _compare(
    first: dict[str, tuple[Contender, dict[str, Tensor]]],
    contender: Contender,
    found: dict[str, Tensor],
    tolerance: float,
) -> None:
    twin, expected = first.setdefault(contender.computes, (contender, found))
    if twin is contender:
        return
    if found.keys() != expected.keys():
        raise AssertionError(f"{contender} and {twin} do not have the same gradients")
    for name, tensor in found.items():
        wanted = expected[name].to(torch.promote_types(tensor.dtype, torch.float32))
        error = float((tensor - wanted.view_as(tensor)).norm() / wanted.norm())
        if not error <= tolerance:
            raise AssertionError(f"{contender} and {twin} differ in {name}, by {error:.2g}")


def _results(case: Case, contender: Contender) -> dict[str, Tensor]:
    case.clear_gradients(contender)
    inputs = case.inputs_for(contender)
    with contender.running(), _fused(contender) if contender.backend else nullcontext():
        output = contender.call(*inputs)
        if torch.is_grad_enabled():
            if contender.compiled and not _is_compiled(output.grad_fn):
                raise AssertionError(f"{contender} ran eagerly")
            output.backward(case.upstream)
    if (output.shape, output.dtype) != (case.upstream.shape, case.upstream.dtype):
        raise AssertionError(f"{contender} gives {output.dtype} of shape {tuple(output.shape)}")
    found = {"the output": output.detach()}
    for kind, leaves in (("input", inputs), ("parameter", contender.parameters)):
        for index, leaf in enumerate(leaves):
            if leaf.grad is not None:
                found[f"the gradient of {kind} {index}"] = leaf.grad
    case.clear_gradients(contender)
    if case.whole_model and len(found) > 1:
        # As one: some true gradients are zero, and come out as rounding noise.
        loss, *gradients = found.values()
        return {"the loss": loss, "the gradients": torch.cat([g.flatten() for g in gradients])}
    return found


@contextmanager
def _fused(contender: Contender) -> Iterator[None]:
    refuse = mock.Mock(side_effect=AssertionError(f"{contender} ran the plain formula"))
    if fa.backend_for(machine.DEVICE) != contender.backend:
        raise AssertionError(f"{contender} runs on {fa.backend_for(machine.DEVICE)}")
    # Under torch.compile the library gives Inductor the formula where that is the faster.
    guard = mock.patch.multiple(plain, evaluate=refuse, gradients=refuse)
    with nullcontext() if contender.compiled else guard:
        yield


def _is_compiled(node: Node | None) -> bool:
    """Whether a compiled graph had a part in the output."""
    waiting, seen = [node], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if "CompiledFunction" in node.name():
                return True
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return False
