"""The plain patch on many architectures. Run this file to write its record and docs/models.md."""

import copy
import importlib
import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

sys.path.append(str(Path(__file__).parents[1]))

from support import census
from support.blocks import kept_tensors
from support.paths import DATA, ROOT

import fourier_act as fa
from fourier_act.fuser import running
from fourier_act.integrations.methods import patched

PAGE = ROOT / "docs/models.md"
RECORD = DATA / "census.json"
HEADER = "| What the patch does | Library | Architectures |\n|---|---|---|\n"
OUTCOMES = {
    "fused MLP": "Fuses the MLPs.",
    "fused gate": "Fuses the gates.",
    "rebuilt": "Rebuilds the activations in backward.",
}


def kept_bytes(model, run):
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    storages = [tensor.untyped_storage() for tensor in kept_tensors(run, model)]
    return sum(each.nbytes() for each in storages if each.data_ptr() not in weights)


def results(model, run):
    output = run(model)
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(output, trained, upstream, materialize_grads=True)
    return output, torch.cat([each.flatten() for each in gradients])


def outcome_of(report):
    said = [each.outcome for each in report.replaced]
    outcome = " ".join(text for key, text in OUTCOMES.items() if any(key in each for each in said))
    if not said:
        outcome = f"Leaves `{report.left[0].found.partition('(')[0]}`: {report.left[0].outcome}."
    return outcome or "Makes each activation one kernel."


def entry(library, name):
    """What the patch does to the architecture, and the bytes kept without it and with it."""
    model, run = census.build(library, name)
    before = kept_bytes(model, run)
    outcome = outcome_of(fa.patch(model))
    return {"outcome": outcome, "kept": [before, kept_bytes(model, run)]}


def major_version(library):
    return importlib.import_module(library).__version__.partition(".")[0]


def table(outcomes):
    """From (outcome, library, name) triples, with a row for each outcome and library."""
    groups = defaultdict(list)
    for outcome, library, name in sorted(outcomes):
        groups[outcome, library].append(f"`{name}`")
    rows = (f"| {' | '.join(key)} | {', '.join(names)} |\n" for key, names in groups.items())
    return HEADER + "".join(rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("library", "name"), census.ARCHITECTURES)
def test_outputs_gradients_bytes_kept_and_the_published_table(library, name):
    pytest.importorskip(library)
    original, run = census.build(library, name)
    model, named = copy.deepcopy(original), copy.deepcopy(original)
    report = fa.patch(model)
    for found, expected in zip(results(model, run), results(original, run), strict=True):
        assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())

    (published,) = (each for each in PAGE.read_text("utf-8").splitlines() if f" `{name}`" in each)
    saved = kept_bytes(original, run) - kept_bytes(model, run)
    assert saved == 0 if "Leaves" in published else saved > 0
    assert bool(report.replaced) == (saved > 0)

    fa.patch(named, "fourier")
    (curve,) = fa.activation_parameters(named)
    assert torch.autograd.grad(run(named).sin().sum(), curve)[0].any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("library", "name"), census.ARCHITECTURES)
def test_the_outcome_and_the_bytes_saved_are_those_on_record(library, name):
    pytest.importorskip(library)
    record = json.loads(RECORD.read_text("utf-8"))
    if major_version(library) != record["versions"][library]:
        pytest.skip(f"the record is of another {library}, whose models have other code")
    found, expected = entry(library, name), record[name]
    assert found["outcome"] == expected["outcome"]
    # What the rest of the model keeps differs between releases of PyTorch.
    assert found["kept"][0] - found["kept"][1] >= expected["kept"][0] - expected["kept"][1]


if __name__ == "__main__":
    running.FEW_IN_TRAINING = patched.FEW_TO_REBUILD = 0  # as in the tests
    record = {name: entry(library, name) for library, name in census.ARCHITECTURES}
    found = [(record[name]["outcome"], library, name) for library, name in census.ARCHITECTURES]
    record["versions"] = {library: major_version(library) for library, _ in census.ARCHITECTURES}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    introduction = PAGE.read_text("utf-8").partition(HEADER)[0]
    PAGE.write_text(introduction + table(found), "utf-8")
