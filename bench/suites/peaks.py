"""The peak memory of forward plus backward, and its time, where activations dominate the peak."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import fourier_act as fa
from bench import machine, models, plain
from bench.case import Case, Contender, normal
from bench.measure import Record, Settings, measure
from bench.models import CHECKPOINTED, LLAMA, PATCHED, RECOMPUTING, UNPATCHED, VIT, checkpointed
from bench.results import Outcome, Report, Table, Target, digits, megabytes, memory_bars

IMAGES = f"{VIT} at batch 32, float32"
LORA = f"{LLAMA} with LoRA on all Linears, 2,048 tokens, without its logits, float32"
LORA_16 = LORA.replace("float32", "bfloat16")
BLOCK = "One 1024 to 4096 gated block on 32,768 rows, float32"
SUBJECTS = {"vit": IMAGES, "lora": LORA, "lora_bfloat16": LORA_16, "block": BLOCK}
if "bfloat16" not in machine.PRODUCT_DTYPES:
    del SUBJECTS["lora_bfloat16"]
FORMS = UNPATCHED, PATCHED, RECOMPUTING
# The percentage of the unpatched peak that each form should save.
GOALS = {IMAGES: {PATCHED: 20, RECOMPUTING: 40}, LORA: {RECOMPUTING: 40}, BLOCK: {RECOMPUTING: 80}}


def _case(
    forms: dict[str, nn.Module], inputs: tuple[torch.Tensor, ...], upstream: torch.Tensor
) -> Case:
    ours = fa.backend_for(machine.DEVICE)
    contenders = [
        Contender(form, module, "same", ours if form.startswith(PATCHED) else None)
        for form, module in forms.items()
    ]
    options = {"whole_model": True, "counted": True, "fewest_rounds": 2}
    return Case(contenders, inputs, upstream, upstream.dtype, 1, **options)


def _model(subject: str) -> Case:
    model, dtype = VIT if subject == IMAGES else LLAMA, machine.DTYPES[subject.split()[-1]]
    task = models.load(model, dtype)
    inputs = models.batch(model, task, *((32, 0) if model == VIT else (1, 2048)))
    if model == LLAMA:
        task = models.WithoutLogits(models.with_lora(task.model))
    names = *FORMS, *map(checkpointed, FORMS)
    forms = {form: models.in_form(form, task.train()) for form in names}
    return _case(forms, inputs, torch.ones((), device=machine.DEVICE, dtype=dtype))


def _block() -> Case:
    keeping = fa.GatedFFN(1024, 4096, device=machine.DEVICE)
    recomputing = copy.deepcopy(keeping, {id(each): each for each in keeping.parameters()})
    recomputing.recompute = True
    twin = plain.Gated(keeping.gate_proj, keeping.up_proj, nn.SiLU(), keeping.down_proj, 0.0)
    x, upstream = (normal((32768, 1024), torch.float32) for _ in range(2))
    modules = twin, keeping, recomputing, models.Checkpointed(twin)
    forms = dict(zip((*FORMS, CHECKPOINTED), modules, strict=True))
    return _case(forms, (x.requires_grad_(),), upstream)


@pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
def bench_peak(record: Record, settings: Settings, subject: str) -> None:
    record(measure(_block if subject == BLOCK else partial(_model, subject), 1.0, settings))


def _under_checkpointing(subject: str, outcome: Outcome) -> list[Target]:
    figures = [("multiplications", PATCHED), ("peak_bytes", PATCHED), ("peak_bytes", RECOMPUTING)]
    return [
        Target(
            subject,
            f"checkpointed: {figure.removesuffix('_bytes')}, unpatched / {form}",
            outcome.saving(figure, CHECKPOINTED, checkpointed(form)),
            at_least=1,
            device=None,
        )
        for figure, form in figures
        if outcome.get(checkpointed(form))
    ]


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "Peak memory",
        "Of forward plus backward, without the batch, the weights and their gradients. A "
        "checkpointed model has its library's gradient checkpointing around each layer",
    )
    for outcome in outcomes:
        subject = outcome.parameters["subject"]
        if outcome.get(PATCHED) is None:  # Only the default backend is measured.
            continue
        peaks = {each.measured.name: each.measured.peak_bytes or 0 for each in outcome.entries}
        saved = {form: 100 * (1 - peak / peaks[UNPATCHED]) for form, peak in peaks.items()}
        rows = [
            (
                *(form, megabytes(peaks[form]), digits(saved[form]), outcome[form].shown()),
                digits(outcome.ratio(UNPATCHED, form)),
                digits(outcome.saving("multiplications", form, UNPATCHED)),
            )
            for form in peaks
        ]
        header = "Form", "Peak, MB", "Saved, %", "Time, ms", "Speed-up", "Multiplications"
        found.tables.append(Table(subject, header, rows))
        name, *_, dtype = subject.split(", ")
        found.panels[f"{name}, {dtype}"] = memory_bars(outcome.entries, "peak_bytes")
        found.targets += [
            Target(subject, f"saved, {form}", saved.get(form), goal, unit="%", device=None)
            for form, goal in GOALS.get(subject, {}).items()
        ]
        found.targets += _under_checkpointing(subject, outcome)
    return found
