"""The command line: `info`, `list`, and what all commands share."""

import dataclasses
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.backends import KernelCall, forgetting_calls
from support.paths import DOCS

import fourier_act as fa
from fourier_act import backends
from fourier_act.backends import cpu
from fourier_act.cli import info, main


def rows(text):
    """Each indented line of `info`, by section and first word."""
    found = {}
    for line in text.splitlines():
        if not line.startswith(" "):
            section = found[line] = {}
        else:
            name, value = line.split(maxsplit=1)
            section[name] = value
    return found


def test_no_command_shows_the_commands(capsys):
    assert main([]) == 0
    words = capsys.readouterr().out.split()
    assert {"train", "compare", "plot", "explore", "info", "list"} <= set(words)


def test_the_manual_names_only_options_that_exist(capsys):
    for command in ("train", "compare", "plot", "explore"):
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
    documented = set(re.findall(r"--[a-z][a-z-]+", (DOCS / "study.md").read_text("utf-8")))
    assert "--resume" in documented
    assert documented <= set(re.findall("--[a-z-]+", capsys.readouterr().out))


def test_the_library_never_imports_the_study():
    package = Path(fa.__file__).parent
    users = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if re.search(r"^\s*(from|import) .*\b(study|cli)\b", path.read_text("utf-8"), re.MULTILINE)
    }
    assert users == {"__main__.py", "cli", "study"}


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fourier-act {fa.__version__}\n"


def test_info_gives_versions_the_instruction_set_and_every_backend(capsys):
    assert main(["info"]) == 0
    found = rows(capsys.readouterr().out)
    assert found["Versions"]["fourier-act"].startswith(fa.__version__)
    assert found["Versions"]["torch"] == torch.__version__
    for package in ("scipy", "transformers", "timm", "peft"):
        assert found["Versions"][package] == metadata.version(package)
    assert tuple(found["Backends"]) == backends.BACKENDS
    assert found["Backends"]["cpu"].startswith(f"works, instruction set {cpu.instruction_set()} ")
    assert found["Devices"]["cpu"].endswith("runs the cpu backend")


def test_info_says_why_a_backend_did_not_load(capsys, monkeypatch):
    def refuse(*_):
        raise fa.BackendUnavailable("its library is missing")

    assert fa.backend_for("cpu") == "cpu"  # resolved now, so that the refusal is not remembered
    monkeypatch.setattr(cpu, "load", refuse)
    assert main(["info"]) == 0
    found = rows(capsys.readouterr().out)["Backends"]
    assert found["reference"] == "works"
    assert found["cpu"] == "unavailable: its library is missing"


def test_info_says_what_a_gpu_falls_to_and_why(monkeypatch):
    def load(name, device):
        if name == "cuda":
            raise fa.BackendUnavailable(f"its library cannot run on {device}")

    gpu = mock.Mock(major=7, minor=5)
    gpu.name = "Tesla T4"
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(backends, "backend_for", lambda device: "triton")
    monkeypatch.setattr(backends, "load", load)
    assert info._describe("cuda:1") == (
        "Tesla T4, compute capability 7.5; runs the triton backend, "
        "because its library cannot run on cuda:1"
    )


def test_info_reports_a_call_that_raises(capsys, monkeypatch):
    def forward(self, x):
        raise AttributeError("torch has no\nsuch flag")

    monkeypatch.setattr(fa.FourierActivation, "forward", forward)
    assert main(["info"]) == 1
    printed = capsys.readouterr()
    found = rows(printed.out)["Backends"]
    assert found["cpu"] == found["reference"] == "FAILED: AttributeError: torch has no such flag"
    assert "does not work" in printed.err


def test_info_reports_a_backend_that_raises_as_it_loads(capsys, monkeypatch):
    assert fa.backend_for("cpu") == "cpu"
    monkeypatch.setattr(cpu, "load", lambda *_: 1 / 0)
    assert main(["info"]) == 1
    assert rows(capsys.readouterr().out)["Backends"]["cpu"].startswith("FAILED: ZeroDivisionError")


@pytest.mark.parametrize("factor", [1.01, float("nan")])
@pytest.mark.parametrize(
    ("kernel", "field", "name"),
    [
        ("forward_kernel", "output_or_grad", "the output"),
        ("backward_kernel", "dx", "the input's gradient"),
        ("backward_kernel", "dtable", "the coefficients' gradient"),
    ],
)
def test_info_reports_a_wrong_kernel(capsys, monkeypatch, kernel, field, name, factor):
    choose, right = backends.choose, backends.load("cpu", "cpu")

    def spoil(*arguments):
        getattr(right, kernel)(*arguments)
        getattr(KernelCall(*arguments), field).mul_(factor)

    wrong = dataclasses.replace(right, **{kernel: spoil})
    monkeypatch.setattr(
        backends, "choose", lambda by, *rest: wrong if by == "cpu" else choose(by, *rest)
    )
    with forgetting_calls():
        assert main(["info"]) == 1
    found = rows(capsys.readouterr().out)["Backends"]
    assert found["cpu"] == f"FAILED: it differs from the plain formula in {name}"
    assert found["reference"] == "works"


def test_list_gives_every_name_with_its_formula_and_defaults(capsys):
    assert main(["list"]) == 0
    entries = {}
    for line in capsys.readouterr().out.partition("\n\n")[0].splitlines():
        if not line.startswith(" "):
            name = line.split()[0]
        entries[name] = entries.get(name, "") + line
    assert sorted(entries) == sorted(fa.ALL_ACTIVATIONS)
    for name, parts in {
        "prelu": ["fa.PReLU", "x if x > 0, else weight x", "learnable: weight=0.25", "prelu_init"],
        "leaky_relu": ["fixed: slope=0.01", "leaky_relu_slope"],
        "fourier": ["cos(k w x)", "harmonics=2", "init=gelu"],
        "swiglu": ["silu(gate_proj(x))"],
    }.items():
        assert all(part in entries[name] for part in parts), entries[name]


def test_an_interrupt_is_one_line(capsys, monkeypatch):
    def interrupt(options):
        raise KeyboardInterrupt

    monkeypatch.setattr(info, "run", interrupt)
    assert main(["info"]) == 130
    assert capsys.readouterr().err == "fourier-act: interrupted\n"


@pytest.mark.slow
def test_python_m_is_quiet_on_a_closed_pipe_and_imports_nothing_for_training(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    for extra in ("timm", "sklearn", "matplotlib"):
        (tmp_path / f"{extra}.py").write_text("raise RuntimeError('only training needs this')")
    command = [sys.executable, "-m", "fourier_act", "list"]
    with os.fdopen(writer) as closed:
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (141, b"")
