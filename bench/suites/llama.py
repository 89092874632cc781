"""The bfloat16 training step of a Llama of 1.2B parameters, before and after `fa.patch(model)`.

It is built from a config, so it needs no network. A CPU only rehearses, on a small one.
"""

from functools import partial
from typing import Any

import pytest
import torch
import transformers

import fourier_act as fa
from bench import machine, models
from bench.case import Case, Contender
from bench.measure import Record, Settings, measure
from bench.models import PATCHED, RECOMPUTING, UNPATCHED
from bench.pretrained import Task
from bench.results import Outcome, Report, memory_bars, time_bars
from bench.suites.patched import forms_table

SECONDS, FEWEST_ROUNDS = 1.0, 10
# On a GPU, those of Llama 3.2 1B.
LAYERS, WIDTH, VOCABULARY = (16, 2048, 128256) if machine.GPU else (2, 256, 1000)
SHAPE = (4, 2048) if machine.GPU else (2, 64)
WORKS = {"training": "Every weight trained", "lora": "LoRA of rank 16 on every Linear"}


def _llama(dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=WIDTH // 64,
        num_key_value_heads=WIDTH // 256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with machine.DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def build(work: str, dtype: torch.dtype = torch.bfloat16) -> Case:
    task = Task(models.with_lora(_llama(dtype)) if work == "lora" else _llama(dtype)).train()
    trained = [each for each in task.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
    backend = fa.backend_for(machine.DEVICE)
    contenders = [
        Contender(form, models.in_form(form, task), "same", on, optimizer=optimizer)
        for form, on in ((UNPATCHED, None), (PATCHED, backend), (RECOMPUTING, backend))
    ]
    inputs, labels = torch.randint(VOCABULARY, (2, *SHAPE), device=machine.DEVICE)
    one = torch.ones((), device=machine.DEVICE, dtype=dtype)
    return Case(
        contenders, (inputs, labels), one, dtype, 1, whole_model=True, fewest_rounds=FEWEST_ROUNDS
    )


@pytest.mark.parametrize("work", WORKS)
def bench_llama(record: Record, settings: Settings, work: str) -> None:
    record(measure(partial(build, work), SECONDS, settings))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "A Llama, before and after a plain patch",
        f"{LAYERS} layers of width {WIDTH} with random weights, on {machine.label(SHAPE)} tokens "
        "in bfloat16. A step includes the loss and the AdamW update. The peak leaves out the "
        "weights, their gradients and the optimiser's state",
    )
    for outcome in outcomes:
        if outcome.get(PATCHED) is None:  # Only the default backend is timed.
            continue
        case = WORKS[outcome.parameters["work"]]
        found.tables.append(forms_table(case, outcome))
        found.panels[f"{case}: step time"] = time_bars(outcome.entries, outcome[UNPATCHED])
        found.panels[f"{case}: peak memory"] = memory_bars(outcome.entries, "peak_bytes")
    return found
