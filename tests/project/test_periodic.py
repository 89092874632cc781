"""The example of periodic networks and their comparison, on a few steps."""

import sys

import pytest
import torch
from matplotlib.image import imread
from support.paths import ROOT

sys.path.append(str(ROOT))  # neither is installed

from bench import machine, periodic
from examples import periodic as example


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    for problem in periodic.PROBLEMS:
        monkeypatch.setattr(problem, "adam_steps", 2)
    monkeypatch.setattr(example.Poisson, "lbfgs_steps", 2)


def test_the_laplacian():
    points = torch.randn(9, 2)
    x, y = points.T
    found = example.laplacian(lambda p: p[:, 0] ** 3 * p[:, 1].sin(), points)
    torch.testing.assert_close(found, (6 * x - x**3) * y.sin())


def test_the_example_trains_each_network_and_draws_it(tmp_path, capsys):
    example.main(tmp_path / "periodic.png")
    assert capsys.readouterr().out.count("error") == 8
    assert imread(tmp_path / "periodic.png").std() > 0.1


def test_the_search_takes_the_rate_with_the_lowest_loss(monkeypatch):
    monkeypatch.setattr(periodic, "ACTIVATIONS", ["SIREN"])
    monkeypatch.setattr(periodic, "RATES", (float("inf"), 1e-9, 1e-4))
    _, results = periodic.errors(example.Photograph)
    assert results.rows[0][:2] == ["SIREN", "0.0001"]


@pytest.mark.skipif(machine.GPU, reason="the comparison runs on the CPU")
def test_the_costs_are_of_twins_that_agree(monkeypatch):
    monkeypatch.setattr(periodic, "SECONDS", 1e-3)
    (table,) = periodic.costs(example.Poisson)
    peaks = {name: float(peak) for name, _, peak in table.rows}
    assert peaks["FAct from sine"] < peaks["FAct from sine, in plain PyTorch"]
