"""The lowest versions of the model libraries are declared, tested and checked alike."""

import re
import sys
from types import SimpleNamespace

import pytest
from support.paths import ROOT
from torch import nn

import fourier_act as fa
from fourier_act.cli import main
from fourier_act.integrations.versions import LOWEST, require


def pretend(monkeypatch, library, version):
    module = version and SimpleNamespace(__version__=version)
    monkeypatch.setitem(sys.modules, library, module)


def test_the_declared_the_checked_and_the_tested_versions_agree():
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    pins = re.findall(r"^(\S+)==(\S+)$", (ROOT / ".ci/oldest.txt").read_text("utf-8"), re.MULTILINE)
    (torch,) = re.findall(r'"torch>=(.*?)"', project)
    assert dict(pins) == {**LOWEST, "torch": f"{torch}.0"}
    for library, lowest in LOWEST.items():
        assert set(re.findall(rf'"{library}([<>=~!].*?)?"', project)) == {f">={lowest}"}


@pytest.mark.parametrize("version", ["1.0.10", "1.0.100", "1.1.0.dev0", "2.0", "1.0.10+local"])
def test_a_version_that_is_new_enough_is_taken(monkeypatch, version):
    monkeypatch.setitem(LOWEST, "timm", "1.0.10")
    pretend(monkeypatch, "timm", version)
    assert require("timm", "this") is None


@pytest.mark.parametrize("version", ["1.0.9", "0.9.16", "1.0.9.post11", None])
def test_an_older_or_missing_library_is_named(monkeypatch, version):
    monkeypatch.setitem(LOWEST, "timm", "1.0.10")
    pretend(monkeypatch, "timm", version)
    with pytest.raises(ImportError, match=f"this needs timm 1.0.10 .*{version or 'not installed'}"):
        require("timm", "this")


@pytest.mark.parametrize(
    ("library", "feature", "arguments"),
    [
        ("peft", "add_to_adapter", [nn.ReLU()]),
        ("peft", "load_adapter", [nn.ReLU(), "folder"]),
        ("transformers", "from_pretrained", [nn.ReLU, "folder"]),
    ],
)
def test_a_feature_checks_its_library_first(monkeypatch, library, feature, arguments):
    pretend(monkeypatch, library, "0.1.0")
    with pytest.raises(ImportError, match=f"{feature} needs {library} {LOWEST[library]}"):
        getattr(fa, feature)(*arguments)


def test_patching_a_plain_model_needs_none_of_them(monkeypatch):
    for library in LOWEST:
        pretend(monkeypatch, library, "0.1.0")
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    fa.patch(model, "fourier")
    assert isinstance(model[1], fa.FourierActivation)


def test_training_refuses_an_old_timm_in_one_line(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("timm.__version__", "0.9.16")
    assert main(["train", "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"needs timm {LOWEST['timm']} or later, and 0.9.16 is installed" in line
