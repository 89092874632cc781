"""The benchmarks run, compare like with like, and report what they measured. Nothing is timed."""

import json
import subprocess
import sys

import pytest
import torch
from support.paths import ROOT
from torch import nn

import fourier_act as fa

sys.path.append(str(ROOT))  # bench is not installed

from bench import checks, machine, memory, plain, timing
from bench.case import Contender, elementwise, ours
from bench.results import Target, digits
from bench.suites import blocks, catalogue, gated, llama

SHAPE = (4, 64, 96)


def eager(case):
    case.contenders = [contender for contender in case.contenders if not contender.compiled]
    return case


def bench(*arguments):
    command = [sys.executable, "-m", "bench", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.unsampled
def test_a_partial_run_writes_its_results_and_spares_the_full_ones(tmp_path):
    full = tmp_path / "fourier.md"
    full.write_text("a full run")
    saved = tmp_path / "pytest-benchmark.json"
    quick = ("--no-compile", "--effort=0.05", f"--benchmark-json={saved}")
    quick += (f"--backend={machine.fused_backends()[-1]}",)
    run = bench("fourier", "-k", "1x768 and float32", "--out", tmp_path, *quick)
    assert run.returncode == 0, run.stdout + run.stderr

    assert full.read_text() == "a full run"
    folder = tmp_path / "partial"
    assert (folder / "fourier.png").read_bytes().startswith(b"\x89PNG")
    table = (folder / "fourier.md").read_text(encoding="utf-8")
    record = json.loads((folder / "fourier.json").read_text(encoding="utf-8"))
    assert "MALLOC_TRIM_THRESHOLD_=1073741824" in record["machine"]["environment"]
    for expected in ("Partial run", torch.__version__, "nn.GELU", *record["machine"].values()):
        assert expected in table

    fused = record["entries"][0]
    assert fused["backend"] == record["machine"]["backend"] == machine.fused_backends()[-1]
    assert fused["kept_bytes"] == 768 * 4
    assert fused["moved_bytes"] == {"forward": 2 * 3072, "backward": 3 * 3072, "both": 5 * 3072}
    filed = json.loads(saved.read_text(encoding="utf-8"))["benchmarks"]
    assert len(filed) == 3 * len(record["entries"])
    assert fused["quartiles_s"]["both"][1] == pytest.approx(filed[2]["stats"]["median"], rel=1e-3)


@pytest.mark.unsampled
@pytest.mark.parametrize(
    ("arguments", "message"), [(["furrier"], "SUITE must be one of"), (["--effort=0"], "above 0")]
)
def test_bad_arguments_are_named(arguments, message):
    run = bench(*arguments)
    assert run.returncode == 2
    assert message in run.stderr


@pytest.mark.parametrize("name", catalogue.NAMES)
def test_each_activation_has_a_peer_that_computes_the_same(name):
    # PyTorch's slope for it is 1/6 rounded to float32, whatever the dtype.
    dtype = torch.float32 if name == "hardsigmoid" else torch.float64
    checks.check(eager(catalogue.build(name, dtype, SHAPE)))


@pytest.mark.parametrize("layout", ["separate", "packed"])
def test_kept_tensors_count_each_storage_once(layout):
    case = eager(gated.build(layout, torch.float32, SHAPE))
    checks.check(case)
    size = 4 * case.elements
    assert memory.kept_for_backward(case, case.contenders[0]) == (2 * size, 2)
    assert memory.kept_for_backward(case, case.contenders[-1]) == (3 * size, 3)


@pytest.mark.parametrize("kind", blocks.BLOCK)
def test_blocks_have_peers_that_compute_the_same(kind):
    checks.check(eager(blocks.build(kind, blocks.NARROW, 0.1, torch.float32, (2, 64))))


@pytest.mark.skipif(machine.GPU, reason="there it has its full size")
@pytest.mark.parametrize("work", llama.WORKS)
def test_the_patched_llama_computes_the_same_and_keeps_less(work):
    case = llama.build(work, torch.float32)
    checks.check(case)
    unpatched, patched, recomputing = (
        memory.kept_for_backward(case, c)[0] for c in case.contenders
    )
    assert unpatched > patched > recomputing


def test_parameters_are_not_counted_as_kept():
    linear = Contender("linear", nn.Linear(96, 96, device=machine.DEVICE), "linear")
    case = elementwise([linear], SHAPE, torch.float32)
    assert memory.kept_for_backward(case, linear) == (4 * case.elements, 1)


def test_the_peak_is_the_output_and_the_gradient():
    relu = Contender("relu", nn.ReLU(), "relu")
    case = elementwise([relu], SHAPE, torch.float32)
    assert memory.peak_of_step(case, relu) == 2 * 4 * case.elements


@pytest.mark.parametrize(
    ("peer", "random", "message"),
    [
        (nn.SiLU(), False, "differ in the output"),
        (plain.Formula(lambda x: x + (x.relu() - x).detach()), False, "gradient of input 0"),
        (plain.Formula(lambda x: x.relu() * torch.nan), False, "differ in the output"),
        (nn.Sequential(nn.ReLU(), nn.Dropout(0.1)), True, "differ in the norm"),
    ],
)
def test_a_peer_that_computes_something_else_is_refused(peer, random, message):
    contenders = [*ours("ours", fa.ReLU(), "relu"), Contender("peer", peer, "relu")]
    with pytest.raises(AssertionError, match=message):
        checks.check(elementwise(contenders, SHAPE, torch.float32, random))


def test_the_plain_formula_cannot_pass_for_a_fused_backend():
    def unfused(x):
        with fa.use_backend("reference"):
            return fa.functional.mish(x)

    with pytest.raises(AssertionError, match="ran the plain formula"):
        checks.check(elementwise(ours("ours", plain.Formula(unfused), ""), SHAPE, torch.float32))


def test_eager_code_cannot_pass_for_compiled():
    contender = Contender("peer", nn.GELU(), "gelu", compiled=True)
    contender.call = contender.module
    with pytest.raises(AssertionError, match="ran eagerly"):
        checks.check(elementwise([contender], SHAPE, torch.float32))


def test_a_peer_that_overwrites_its_inputs_gets_copies():
    def overwriting(x):
        value = x.relu()
        x.data.zero_()
        return value

    peer = Contender("peer", plain.Formula(overwriting), "relu", overwrites=True)
    case = elementwise([peer, *ours("ours", fa.ReLU(), "relu")], SHAPE, torch.float32)
    checks.check(case)
    timing.step(case, peer)
    assert case.inputs[0].count_nonzero() == case.elements


@pytest.mark.slow
def test_contenders_take_turns_and_start_without_gradients():
    calls = []

    def logging(name):
        return plain.Formula(lambda x: calls.append((name, x.grad)) or x.relu())

    case = elementwise([Contender(name, logging(name), "") for name in "ab"], (8,), torch.float32)
    samples = timing.interleave(case, seconds=1e-6, effort=1)
    assert all(gradient is None for _, gradient in calls)
    names = "".join(name for name, _ in calls)
    assert names.count("ab") + names.count("ba") >= case.fewest_rounds
    for passes in samples:
        assert len(passes["both"]) >= case.fewest_rounds
        assert passes["both"][0] == pytest.approx(
            passes["forward"][0] + passes["backward"][0], abs=1e-6
        )


@pytest.mark.parametrize(
    ("measured", "at_least", "at_most"),
    [
        (1.9, "missed", "met"),
        (2, "met", "met"),
        (2.1, "met", "missed"),
        (torch.nan, *["missed"] * 2),
    ],
)
def test_verdicts(measured, at_least, at_most):
    assert Target("", "", measured, at_least=2).verdict() == at_least
    assert Target("", "", measured, at_most=2).verdict() == at_most
    assert Target("", "", None, at_most=2).verdict() == "not measured"


def test_figures_have_three_digits():
    figures = (0, 0.012345, 0.9996, 12.04, 99.97, 1070.4)
    assert [digits(figure) for figure in figures] == ["0", "0.0123", "1.00", "12.0", "100", "1070"]
