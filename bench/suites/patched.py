"""Whole models before and after `fa.patch(model)`: training, LoRA, inference and generation."""

from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
from torch._functorch import config as functorch

import fourier_act as fa
from bench import machine, models
from bench.case import DEFAULT_PRODUCTS, Case, Contender, compiled
from bench.measure import Record, Settings, measure
from bench.models import CHECKPOINTED, LLAMA, PATCHED, RECOMPUTING, UNPATCHED, VIT, checkpointed
from bench.results import Outcome, Report, Table, Target, digits, megabytes, memory_bars, time_bars

SECONDS, FEWEST_ROUNDS = 4.0, 5
ON_DEFAULT_PRODUCTS = f"{PATCHED}, {DEFAULT_PRODUCTS}"
BUDGET = 0.5  # the share of a compiled block's activations that it may keep
ON_A_BUDGET = f"{compiled(UNPATCHED)}, memory budget {BUDGET}"


class Job(NamedTuple):
    model: str
    work: str  # training, LoRA, inference or generation
    batch: int
    tokens: int = machine.TOKENS

    def __str__(self) -> str:
        return f"{self.model}, {self.work}, {self.batch}x{self.tokens}"

    @property
    def trains(self) -> bool:
        return self.work in ("training", "LoRA")


JOBS = [
    Job(VIT, "training", 256 if machine.GPU else 16),
    Job(VIT, "inference", 16),
    Job(LLAMA, "training", 2, 512),
    Job(LLAMA, "LoRA", 2, 512),
    Job(LLAMA, "generation", 1, 4),
]
TASKS = {
    "inference": models.Inference,
    "generation": models.Generation,
    "LoRA": models.WithoutLogits,
}


class BlockwiseCompiled(Contender):
    """Its repeated block is compiled once, and the rest is eager."""

    @property
    def call(self) -> Any:
        return self.module


def _inductor_on_a_budget(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """As a backend of its own, it shares no graph with the form that has no budget."""
    with functorch.patch(activation_memory_budget=BUDGET):
        return torch._inductor.compile(graph, inputs)


def build(job: Job, dtype: torch.dtype) -> Case:
    task = models.load(job.model, dtype)
    inputs = models.batch(job.model, task, job.batch, job.tokens)
    if job.work == "LoRA":
        task.model = models.with_lora(task.model)
    task = TASKS.get(job.work, type(task))(task.model).train(job.trains)
    trained = [each for each in task.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True) if job.trains else None

    def contender(form: str, name: str = "", kind: type = Contender, **more: Any) -> Any:
        backend = fa.backend_for(machine.DEVICE) if form.startswith(PATCHED) else None
        module = models.in_form(form, task)
        return kind(name or form, module, "same", backend, optimizer=optimizer, **more)

    def compiling(form: str, name: str, compiler: Any) -> Any:
        made = contender(form, name, BlockwiseCompiled, compiled=True)
        for block in models.repeated_blocks(made.module):
            block.compile(fullgraph=True, dynamic=False, backend=compiler)
        return made

    contenders = [contender(UNPATCHED), contender(PATCHED)]
    if machine.takes_onednn(dtype):
        contenders.append(contender(PATCHED, ON_DEFAULT_PRODUCTS, default_products=True))
    if job.trains:
        contenders += map(contender, (RECOMPUTING, CHECKPOINTED, checkpointed(PATCHED)))
    for form in (UNPATCHED, PATCHED) if job.model == VIT else (UNPATCHED,) * job.trains:
        contenders.append(compiling(form, compiled(form), "inductor"))
    if job.work == "LoRA":
        contenders.append(compiling(UNPATCHED, ON_A_BUDGET, _inductor_on_a_budget))
    one = torch.ones((), device=machine.DEVICE, dtype=dtype)
    return Case(contenders, inputs, one, dtype, 1, whole_model=True, fewest_rounds=FEWEST_ROUNDS)


@pytest.mark.parametrize("dtype", machine.PRODUCT_DTYPES)
@pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.model}-{job.work}")
def bench_patched(record: Record, settings: Settings, job: Job, dtype: str) -> None:
    with torch.set_grad_enabled(job.trains):
        record(measure(partial(build, job, machine.DTYPES[dtype]), SECONDS, settings))


def forms_table(title: str, outcome: Outcome) -> Table:
    rows = [
        (
            entry.measured.name,
            entry.shown(),
            digits(outcome[UNPATCHED].time() / entry.time()),
            megabytes(entry.measured.kept_bytes or None),
            megabytes(entry.measured.peak_bytes),
        )
        for entry in outcome.entries
    ]
    return Table(title, ("Form", "Time, ms", "Speed-up", "Kept, MB", "Peak, MB"), rows)


def _targets(case: str, job: Job, dtype: str, outcome: Outcome) -> list[Target]:
    fast = machine.takes_onednn(machine.DTYPES[dtype])
    goals = {PATCHED: 1.45 if fast else 1.03, RECOMPUTING: 1.25 if fast else 0.9}
    if job.work == "generation":
        goals = {PATCHED: 1}
    if job.work == "LoRA":
        goals = {PATCHED: 1.12 if dtype == "bfloat16" else 1.35 if fast else 1.05}
    targets = [
        Target(case, f"speed-up, {form}", outcome.ratio(UNPATCHED, form), at_least=goal)
        for form, goal in goals.items()
        if outcome.get(form)
    ]
    if outcome.get(ON_DEFAULT_PRODUCTS) and job.work == "LoRA":
        gain = outcome.ratio(UNPATCHED, ON_DEFAULT_PRODUCTS)
        targets.append(Target(case, f"speed-up, {ON_DEFAULT_PRODUCTS}", gain, at_least=1.05))
    if (job.work, dtype) == ("LoRA", "bfloat16"):
        gain = outcome.saving("peak_bytes", UNPATCHED, PATCHED)
        targets.append(Target(case, "peak, unpatched / patched", gain, at_least=1.45, device=None))
    return targets


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Whole models, before and after a plain patch",
        "A training or LoRA step includes the AdamW update, and generation makes "
        f"{models.Generation.TOKENS} tokens. LoRA has rank 16 on every Linear, and its step "
        "leaves out the logits. A compiled form has its repeated block compiled. "
        "The peak leaves out the weights, their gradients and the optimiser's state. Neither "
        "model has dropout, so a gain comes from the activation and the tiles, and from the "
        f'products only as far as it is lost in a row "{ON_DEFAULT_PRODUCTS}"',
    )
    for outcome in outcomes:
        job, dtype = outcome.parameters["job"], outcome.parameters["dtype"]
        case = f"{job}, {dtype}"
        if outcome.get(PATCHED) is None:  # Only the default backend is timed.
            continue
        found.tables.append(forms_table(case, outcome))
        found.targets += _targets(case, job, dtype, outcome)
        if job.work == "training":
            found.panels[f"Step time, {case}"] = time_bars(outcome.entries, outcome[UNPATCHED])
            found.panels[f"Peak memory, {case}"] = memory_bars(outcome.entries, "peak_bytes")
    return found
