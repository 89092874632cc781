"""`python -m bench.periodic errors`, or `costs`: the networks of examples/periodic.py, compared."""

import argparse
import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench import machine, plain
from bench.case import Case, Contender, ours
from bench.measure import Settings, measure
from bench.results import Table
from bench.writing import markdown
from examples.periodic import ACTIVATIONS, GRID, Photograph, Poisson, error, trained

PROBLEMS = (Photograph, Poisson)
RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
SEARCH_SEED, SEEDS = 0, (1, 2, 3)
SECONDS = 2.0


def errors(problem: Any) -> list[Table]:
    search, results = [], []
    for name in ACTIVATIONS:
        losses = {rate: trained(problem, name, rate, SEARCH_SEED).loss().item() for rate in RATES}
        best = min((rate for rate in RATES if math.isfinite(losses[rate])), key=losses.__getitem__)
        found = [error(trained(problem, name, best, seed)) for seed in SEEDS]
        search.append([name, *(f"{loss:.2e}" for loss in losses.values())])
        each = ", ".join(f"{value:.2e}" for value in found)
        results.append([name, f"{best:g}", f"{statistics.median(found):.2e}", each])
        print(problem.__name__, *results[-1], flush=True)
    return [
        Table(
            f"{problem.__name__}: the final loss at each rate, with seed {SEARCH_SEED}",
            ["Network", *(f"{rate:g}" for rate in RATES)],
            search,
        ),
        Table(
            f"{problem.__name__}: the relative error at the rate with the lowest loss",
            ["Network", "Rate", "Median", f"Seeds {', '.join(map(str, SEEDS))}"],
            results,
        ),
    ]


class _Loss(nn.Module):
    def __init__(self, problem: Any, name: str, in_plain_pytorch: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model = model = problem(name)
        if in_plain_pytorch:
            curve = model.net[1]
            formula = plain.fourier if curve.state_dict() else torch.sin
            twin = plain.Formula(lambda x, **state: formula(model.omega * x, **state), curve)
            for index in range(1, len(model.net), 2):
                model.net[index] = twin

    def forward(self) -> Tensor:
        loss: Tensor = self.model.loss()
        return loss


def _case(problem: Any) -> Case:
    contenders = []
    for name in ACTIVATIONS:
        contenders += ours(name, _Loss(problem, name), name)
    for name in ("SIREN", "FAct from sine"):
        contenders.append(Contender(f"{name}, in plain PyTorch", _Loss(problem, name, True), name))
    return Case(contenders, (), torch.ones(()), torch.float32, len(GRID), whole_model=True)


def costs(problem: Any) -> list[Table]:
    rows = [
        [
            each.name,
            f"{1000 * statistics.median(each.samples['both']):.2f}",
            f"{(each.peak_bytes or 0) / 1e6:.1f}",
        ]
        for each in measure(partial(_case, problem), SECONDS, Settings())
    ]
    title = f"{problem.__name__}: the loss and its gradient"
    return [Table(title, ["Network", "Median time, ms", "Peak memory, MB"], rows)]


def main() -> None:
    parts = {"errors": errors, "costs": costs}
    parser = argparse.ArgumentParser(prog="python -m bench.periodic", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, help="default: this machine's in bench/results")
    options = parser.parse_args()
    if machine.GPU:
        parser.error("this comparison runs on the CPU: set CUDA_VISIBLE_DEVICES to nothing")
    folder = options.out or Path(__file__).with_name("results") / machine.folder_name()
    folder.mkdir(parents=True, exist_ok=True)
    text = [
        f"# Periodic networks: {options.part}",
        f"Written by `python -m bench.periodic {options.part}`.",
        "\n".join(f"- {name.capitalize()}: {fact}" for name, fact in machine.facts().items()),
        *(markdown(table) for problem in PROBLEMS for table in parts[options.part](problem)),
    ]
    path = folder / f"periodic-{options.part}.md"
    path.write_text("\n\n".join(text) + "\n", encoding="utf-8")
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
