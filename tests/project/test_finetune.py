"""The fine-tuning comparison, on a made-up task, and its published results."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from support import zoo
from support.paths import ROOT

sys.path.append(str(ROOT))  # bench is not installed

from bench.finetune import arms, costs, log, report, search, tasks, training
from bench.finetune.arms import Series
from bench.finetune.comparison import compare

PUBLISHED = sorted(ROOT.glob("bench/results/*/finetune.jsonl"))


@pytest.fixture(scope="module")
def task():
    """Which of two patterns an image holds, under noise."""
    torch.manual_seed(0)
    patterns, labels = torch.randn(2, 3, 32, 32), torch.arange(64) % 2
    splits = [tasks.Split(patterns[labels] + torch.randn(64, 3, 32, 32), labels) for _ in range(3)]
    encoder = zoo.vit()
    encoder.reset_classifier(0)
    projections = r".*\.(attn\.(qkv|proj)|mlp\.fc[12])"
    return tasks.Task("images", encoder, tasks.Data(*splits), 2, projections)


def run_of(arm):
    rates = dict.fromkeys(("head", "biases", "LoRA", "curve"), 0.01)
    return training.Run(arm, Series(1, 1.0) if arm in arms.CURVES else None, rates, 10)


def test_each_arm_trains_what_it_names_and_nothing_else(task):
    narrow, wide, before = zoo.WIDTH, zoo.WIDE, str(task.encoder)
    lora = 2 * (4 * narrow + 2 * narrow + 2 * (narrow + wide))
    biases = 2 * narrow + 2 * (7 * narrow + wide)
    found = costs.measure(task, [run_of(arm) for arm in arms.ARMS])
    assert [each.parameters for each in found.values()] == [
        0,
        3,
        6,
        6 * wide,
        biases,
        lora,
        lora + 6,
    ]
    assert found[arms.HEAD].kept_bytes < found[arms.PER_BLOCK].kept_bytes
    assert str(task.encoder) == before


def test_kept_features_give_the_scores_of_running_the_encoder(task):
    kept = training.train(task, run_of(arms.HEAD))
    idle = training.Run(arms.BIASES, None, {"head": 0.01, "biases": 0.0}, 10)
    assert training.train(task, idle) == pytest.approx(kept, rel=1e-4)
    assert kept["loss"] < 0.9 * math.log(2)


def test_a_search_never_reads_the_test_split_and_is_not_repeated(task, tmp_path, monkeypatch):
    blind = tasks.Task("images", task.encoder, task.data._replace(test=None), 2, "")
    monkeypatch.setattr(tasks.Task, "classes", 2)
    monkeypatch.setattr(search, "descend", lambda grid, first, loss: {first: loss(first)})
    found = search.search(log.Log(tmp_path / "log"), blind, arms.PER_BLOCK, Series(1, 1.0))
    monkeypatch.setattr(log, "train", None)
    assert search.search(log.Log(tmp_path / "log"), blind, arms.PER_BLOCK, Series(1, 1.0)) == found


@pytest.mark.parametrize("best", [3e-5, 1e-2, 1.0])
def test_a_search_ends_between_two_worse_rates(best):
    def loss(rate):
        return math.nan if rate > best else best / rate

    start = min(search.FIRST_RATE, search.RATES[search.RATES.index(best) + 1])
    losses = search.descend(search.RATES, start, loss)
    assert min(losses, key=losses.get) == best
    assert min(losses) < best < max(losses)


def test_a_best_rate_at_the_edge_is_an_error():
    with pytest.raises(RuntimeError, match="edge of the grid"):
        search.descend(search.RATES, search.FIRST_RATE, lambda rate: rate)


def test_more_harmonics_have_to_earn_their_cost():
    losses = {Series(1, 1.0): 1.1, Series(2, 1.0): 1.009, Series(2, 2.0): 1.005, Series(4, 1.0): 1}
    assert search.choose_series(losses) == Series(2, 2.0)


def test_wordnet_gives_definitions_without_their_examples(tmp_path):
    licence = "  1 This software | and database\n"
    (tmp_path / "data.noun").write_text(licence + '001 05 n 01 cat 0 000 | A pet; "it purrs"  \n')
    (tmp_path / "data.verb").write_text(licence + "002 38 v 01 run 0 000 | move fast  \n")
    assert tasks.definitions(tmp_path) == {"a pet": 5, "move fast": 38}


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.parent.name)
def test_the_published_scores_follow_from_the_published_runs(path, monkeypatch):
    monkeypatch.setattr(log, "train", None)
    runs = log.Log(path)
    both = [SimpleNamespace(name="images", epochs=3), SimpleNamespace(name="text", epochs=2)]
    searched = search.search_series(runs, both)
    series = search.choose_series({each: search.mean_loss(of) for each, of in searched.items()})
    outcomes = {task.name: compare(runs, task, series) for task in both}
    free = dict.fromkeys(outcomes, dict.fromkeys(arms.ARMS, costs.Cost(0, 0, 0, 0)))
    again = report.report({}, searched, series, outcomes, free)
    published = path.with_suffix(".md").read_text(encoding="utf-8")
    assert again.partition("### Targets")[2] == published.partition("### Targets")[2]
    for outcome in (*outcomes["images"].values(), *outcomes["text"].values()):
        assert ", ".join(f"{accuracy:.1f}" for accuracy in outcome.each()) in published
