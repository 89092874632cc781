"""A gated block as people fine-tune it: with LoRA, in bfloat16, and waiting for the host."""

import copy
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any
from unittest import mock

import psutil
import pytest
import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

import fourier_act as fa
from bench import ENVIRONMENT, machine, models
from bench.case import Case, Contender, normal
from bench.measure import Measurement, Record, Settings, measure
from bench.models import CHECKPOINTED, PATCHED, RECOMPUTING, UNPATCHED
from bench.results import Outcome, Report, Table, Target, digits, megabytes, time_bars

OURS = "fa.GatedFFN"
# A backward pass has a cost of its own, which a chain of this many calls shares.
CHAIN = 12
HOST_GOALS = {"training": 1.25, "LoRA": 1.15, "one token": 0.95}
PRECISIONS = [*machine.PRODUCT_DTYPES, *["autocast"] * ("bfloat16" in machine.PRODUCT_DTYPES)]
ROWS, LENGTHS = 2048, 2000


def _llama_mlp(narrow: int, wide: int) -> nn.Module:
    config = LlamaConfig(hidden_size=narrow, intermediate_size=wide, num_attention_heads=2)
    return LlamaMLP(config).to(machine.DEVICE)


def _twin(module: nn.Module, **patch: Any) -> nn.Module:
    twin = copy.deepcopy(module, {id(each): each for each in module.parameters()})
    fa.patch(twin, **patch)
    return twin


def _as_ours(mlp: Any) -> nn.Module:
    block = fa.GatedFFN(mlp.hidden_size, mlp.intermediate_size)
    block.gate_proj, block.up_proj, block.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return block


def _contenders(forms: dict[str, nn.Module]) -> list[Contender]:
    backend = fa.backend_for(machine.DEVICE)
    return [
        Contender(form, module, "same", None if form.startswith(UNPATCHED) else backend)
        for form, module in forms.items()
    ]


@torch.no_grad()
def _keep_in_range(chain: nn.Sequential, x: Tensor) -> None:
    """Each gate squares its input's size, which would soon be zero."""
    for mlp in chain:
        size = mlp(x).std()
        for name, weight in mlp.get_submodule("down_proj").named_parameters():
            weight /= 1 if "lora_A" in name else size
        x = mlp(x)


def _too_small_to_compute(work: str) -> Case:
    chain = nn.Sequential(*[_llama_mlp(16, 32) for _ in range(CHAIN)])
    if work == "LoRA":
        models.with_lora(chain, rank=4)
    ours = nn.Sequential(*map(_as_ours, chain))
    forms = {UNPATCHED: chain, PATCHED: _twin(chain), OURS: ours}
    shape = (1, 1 if work == "one token" else 4, 16)
    x, upstream = normal(shape, torch.float32).requires_grad_(), normal(shape, torch.float32)
    _keep_in_range(chain, x)
    contenders = _contenders(
        {form: each.train(work != "one token") for form, each in forms.items()}
    )
    return Case(contenders, (x,), upstream, torch.float32, 1, host_bound=True, counted=True)


@pytest.mark.parametrize("work", HOST_GOALS, ids=["training", "lora", "token"])
def bench_host(record: Record, settings: Settings, work: str) -> None:
    with torch.set_grad_enabled(work != "one token"):
        record(measure(partial(_too_small_to_compute, work), 1.0, settings))


class _Autocast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Any:
        with torch.autocast(machine.DEVICE.type, torch.bfloat16):
            return self.module(x)


def _with_lora(precision: str) -> Case:
    dtype = machine.DTYPES.get(precision, torch.bfloat16)
    models.with_lora(mlp := _llama_mlp(768, 3072).to(dtype))
    forms = {UNPATCHED: mlp, PATCHED: _twin(mlp), RECOMPUTING: _twin(mlp, recompute=True)}
    forms[CHECKPOINTED] = models.Checkpointed(mlp)
    if precision == "autocast":
        forms = {form: _Autocast(each) for form, each in forms.items()}
    x, upstream = normal((ROWS, 768), dtype).requires_grad_(), normal((ROWS, 768), dtype)
    return Case(_contenders(forms), (x,), upstream, dtype, ROWS * 3072, counted=True)


@pytest.mark.parametrize("precision", PRECISIONS)
def bench_lora(record: Record, settings: Settings, precision: str) -> None:
    record(measure(partial(_with_lora, precision), 1.0, settings))


def _growth(form: str) -> Measurement:
    """Of this process, from the end of a first step at the greatest length."""
    mlp = _llama_mlp(256, 1024)
    mlp = _twin(mlp) if form == PATCHED else mlp
    lengths = [LENGTHS, *random.Random(0).sample(range(1, LENGTHS), LENGTHS - 1)]
    sizes, times = [], []
    for length in lengths:
        start = time.perf_counter()
        mlp(torch.randn(length, 256, requires_grad=True)).sum().backward()
        times.append(time.perf_counter() - start)
        sizes.append(psutil.Process().memory_info().rss)
    backend = "cpu" if form == PATCHED else None
    return Measurement(form, {"both": times}, backend, peak_bytes=max(sizes) - sizes[0])


@pytest.mark.skipif(machine.GPU, reason="only a CPU's products are cached by shape")
def bench_growth(record: Record) -> None:
    """With glibc's usual settings."""
    usual = {name: value for name, value in os.environ.items() if name not in ENVIRONMENT}
    measurements = []
    for form in (UNPATCHED, PATCHED):
        with (
            mock.patch.dict(os.environ, usual, clear=True),
            ProcessPoolExecutor(1, get_context("spawn")) as process,
        ):
            measurements.append(process.submit(_growth, form).result())
    record(measurements)


def _report_host(found: Report, work: str, outcome: Outcome) -> None:
    rows = [
        (
            entry.measured.name,
            digits(1e6 * entry.time() / CHAIN),
            digits(outcome.ratio(UNPATCHED, entry.measured.name)),
            digits((entry.measured.operators or 0) / CHAIN),
        )
        for entry in outcome.entries
    ]
    title = f"A 16 to 32 block, too small to compute, {work}"
    found.tables.append(Table(title, ("Form", "Host time, µs", "Speed-up", "Operators"), rows))
    for form in (PATCHED, OURS):
        gain = outcome.ratio(UNPATCHED, form)
        found.targets.append(
            Target(title, f"speed-up, {form}", gain, HOST_GOALS[work], device=None)
        )


def _report_lora(found: Report, precision: str, outcome: Outcome) -> None:
    rows = [
        (
            entry.measured.name,
            entry.shown(),
            digits(outcome.ratio(UNPATCHED, entry.measured.name)),
            str(entry.measured.operators),
            megabytes(entry.measured.traffic_bytes),
            megabytes(entry.measured.kept_bytes),
        )
        for entry in outcome.entries
    ]
    title = f"A 768 to 3072 block with LoRA on {ROWS:,} rows, {precision}"
    header = "Form", "Time, ms", "Speed-up", "Operators", "Moved, MB", "Kept, MB"
    found.tables.append(Table(title, header, rows))
    found.panels[precision] = time_bars(outcome.entries, outcome[UNPATCHED])
    if precision == "bfloat16":
        for what, figure, goal in (("moved", "traffic_bytes", 3), ("kept", "kept_bytes", 2.5)):
            gain = outcome.saving(figure, UNPATCHED, PATCHED)
            found.targets.append(Target(title, f"fewer bytes {what}", gain, goal, device=None))


def _report_growth(found: Report, outcome: Outcome) -> None:
    title = f"A 256 to 1024 MLP, trained at {LENGTHS:,} lengths"
    rows = [
        (each.measured.name, megabytes(each.measured.peak_bytes), digits(each.stats["both"].total))
        for each in outcome.entries
    ]
    found.tables.append(Table(title, ("Form", "Growth of the process, MB", "Time, s"), rows))
    growth = (outcome[PATCHED].measured.peak_bytes or 0) / 1e6
    found.targets.append(Target(title, "growth, patched", growth, at_most=150, unit=" MB"))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Llama's MLP as it is fine-tuned",
        "Forward plus backward. LoRA is PEFT's, in float32, and autocast is over a bfloat16 base. "
        "The bytes moved are those of each operator's operands and results",
    )
    for outcome in outcomes:
        if outcome.get(PATCHED) is None:  # Only the default backend is measured.
            continue
        if work := outcome.parameters.get("work"):
            _report_host(found, work, outcome)
        elif precision := outcome.parameters.get("precision"):
            _report_lora(found, precision, outcome)
        else:
            _report_growth(found, outcome)
    return found
