"""`python -m bench.finetune [MODEL ...]`: what `patch` does to logits, memory and loss.

No figure here depends on the machine's load.
"""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor

import fourier_act as fa
from bench import memory, pretrained
from bench.case import Case, Contender
from bench.pretrained import SOURCES, Source, Task

LONG, SHORT = 512, 64  # tokens, for memory and for fine-tuning
HELD_OUT = 4
# A RAF's top coefficients are about 1e-4, so it needs shorter steps.
FOURIER_RATE, RAF_RATE = 1e-3, 2e-5
# Steps, and the weights' learning rate. Batch norms need more steps to renew their statistics.
TRANSFORMER, RESNET = (12, 5e-5), (36, 5e-4)
VARIANTS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "none": (None, {}),
    "raf": ("raf", {}),
    "fourier": ("fourier", {}),
    "wide fourier": ("fourier", {"fourier_harmonics": 64, "fourier_omega": 0.125}),
}


def plain_patch(source: Source, task: Task) -> tuple[float, int, int]:
    """The largest change of a logit, as a share of the largest; and bytes kept before and after."""
    batch = pretrained.examples(source, task, 1, LONG)
    patched, kept = copy.deepcopy(task), []
    fa.patch(patched.model)
    with torch.no_grad():
        before, after = task.logits(batch[0]), patched.logits(batch[0])
    for each in (copy.deepcopy(task), patched):
        contender = Contender(source.name, each.train(), "loss")
        case = Case([contender], batch, torch.ones(()), torch.float32, elements=1)
        kept.append(memory.kept_for_backward(case, contender)[0])
    return float((after - before).abs().max() / before.abs().max()), kept[0], kept[1]


def fine_tune(
    task: Task, inputs: Tensor, labels: Tensor, steps: int, rate: float
) -> tuple[float, float]:
    """The loss on the first examples, before and after training on the others, with no dropout."""
    curves = fa.activation_parameters(task)
    weights = [each for each in task.parameters() if each not in set(curves)]
    is_raf = any(isinstance(each, fa.RationalActivation) for each in task.modules())
    curve_rate = RAF_RATE if is_raf else FOURIER_RATE
    groups = [{"params": weights, "lr": rate}, {"params": curves, "lr": curve_rate}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    held_out = torch.no_grad()(lambda: float(task(inputs[:HELD_OUT], labels[:HELD_OUT])))
    start = held_out()
    for module in task.modules():
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    for x, y in zip(inputs[HELD_OUT:].chunk(steps), labels[HELD_OUT:].chunk(steps), strict=True):
        task(x, y).backward()
        torch.nn.utils.clip_grad_norm_(task.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    task.eval()
    return start, held_out()


def _rows(source: Source, longer: int) -> tuple[list[str], list[str]]:
    task = pretrained.load(source)
    change, before, after = plain_patch(source, task)
    sizes = [f"{change:.0e}", f"{before / 1e6:.1f}", f"{after / 1e6:.1f}"]
    batch, losses = 1 if source.reads_text else 2, []
    steps, rate = TRANSFORMER if source.blocks else RESNET
    steps *= longer
    data = pretrained.examples(source, task, HELD_OUT + steps * batch, SHORT)
    for activation, keys in VARIANTS.values():
        twin = copy.deepcopy(task)
        if activation:
            fa.patch(twin.model, activation, **keys)
        losses.append("{:.2f} → {:.2f}".format(*fine_tune(twin, *data, steps, rate)))
    return [*sizes, f"{1 - after / before:.1%}"], losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(SOURCES))
    parser.add_argument("--longer", type=int, choices=(1, 2, 3), default=1, help="times the steps")
    options = parser.parse_args()
    names = options.models or list(SOURCES)
    if unknown := [name for name in names if name not in SOURCES]:
        parser.error(f"MODEL must be one of {', '.join(SOURCES)}, got {unknown[0]!r}")
    rows = {f"`{SOURCES[name].name}`": _rows(SOURCES[name], options.longer) for name in names}
    headers = ["Change of logits", "Kept before, MB", "Kept after, MB", "Fewer"], list(VARIANTS)
    for table, header in enumerate(headers):
        print("\n| Model | " + " | ".join(header) + " |\n" + "|---" * (len(header) + 1) + "|")
        for name, cells in rows.items():
            print(f"| {name} | " + " | ".join(cells[table]) + " |")


if __name__ == "__main__":
    main()
