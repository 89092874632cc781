"""The peak memory of forward plus backward, at sizes where activations dominate it."""

import pytest
import torch
from torch import nn

import fourier_act as fa
from bench import machine, models, plain
from bench.case import Case, Contender, normal
from bench.measure import Record, weigh
from bench.models import CHECKPOINTED, LLAMA, PATCHED, RECOMPUTING, UNPATCHED, VIT
from bench.results import Outcome, Report, Table, Target, digits, megabytes, memory_bars

IMAGES = f"{VIT} at batch 32"
LORA = f"{LLAMA} with LoRA on all Linears, 2,048 tokens, without its logits"
BLOCK = "One 1024 to 4096 gated block on 32,768 rows"
# The percentage of the unpatched peak that each form should save.
GOALS = {IMAGES: {PATCHED: 20, RECOMPUTING: 40}, LORA: {RECOMPUTING: 40}, BLOCK: {RECOMPUTING: 80}}


def _case(
    forms: dict[str, nn.Module], inputs: tuple[torch.Tensor, ...], upstream: torch.Tensor
) -> Case:
    ours = {PATCHED: fa.backend_for(machine.DEVICE), RECOMPUTING: fa.backend_for(machine.DEVICE)}
    contenders = [Contender(form, module, form, ours.get(form)) for form, module in forms.items()]
    return Case(contenders, inputs, upstream, torch.float32, 1)


def _model(subject: str) -> Case:
    model = VIT if subject == IMAGES else LLAMA
    task = models.load(model, torch.float32)
    inputs = models.batch(model, task, *((32, 0) if model == VIT else (1, 2048)))
    if subject == LORA:
        models.add_lora(task)
        task = models.WithoutLogits(task.model)
    names = UNPATCHED, CHECKPOINTED, PATCHED, RECOMPUTING
    forms = {form: models.in_form(form, task.train()) for form in names}
    return _case(forms, inputs, torch.ones((), device=machine.DEVICE))


def _block() -> Case:
    keeping = fa.GatedFFN(1024, 4096, device=machine.DEVICE)
    recomputing = fa.GatedFFN(1024, 4096, device=machine.DEVICE, recompute=True)
    twin = plain.Gated(keeping.gate_proj, keeping.up_proj, nn.SiLU(), keeping.down_proj, 0.0)
    x, upstream = (normal((32768, 1024), torch.float32) for _ in range(2))
    forms = {UNPATCHED: twin, PATCHED: keeping, RECOMPUTING: recomputing}
    return _case(forms, (x.requires_grad_(),), upstream)


@pytest.mark.parametrize("subject", GOALS, ids=["vit", "lora", "block"])
def bench_peak(record: Record, subject: str) -> None:
    record(weigh(_block() if subject == BLOCK else _model(subject)))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Peak memory",
        "Of forward plus backward in float32, without the batch, the weights and their gradients",
    )
    for outcome in outcomes:
        subject = outcome.parameters["subject"]
        peaks = {each.measured.name: each.measured.peak_bytes or 0 for each in outcome.entries}
        saved = {form: 100 * (1 - peak / peaks[UNPATCHED]) for form, peak in peaks.items()}
        rows = [(form, megabytes(peaks[form]), digits(saved[form])) for form in peaks]
        found.tables.append(Table(subject, ("Form", "Peak, MB", "Saved, %"), rows))
        found.panels[subject.partition(",")[0]] = memory_bars(outcome.entries, "peak_bytes")
        found.targets += [
            Target(subject, f"saved, {form}", saved.get(form), goal, unit="%", device=None)
            for form, goal in GOALS[subject].items()
        ]
    return found
