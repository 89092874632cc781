"""A stopped run ends with the same bits as one that never stopped, alone or under torchrun."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.study import assert_same_run, idx_folder, metrics, record, refusal, run, weights

from fourier_act.atomic import replacing
from fourier_act.cli import main
from fourier_act.study import plots, training
from fourier_act.study.recipes import PRESETS

TRAIN = "train --data idx --batch-size 15 --epochs 2"

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the processes that tests start
    monkeypatch.setattr(plots, "save", lambda figure, path: path.touch())  # It outlasts the run.
    idx_folder()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def interrupted(command, owner, name, at):
    """Runs the command up to that call of the function. False if it ended first."""
    function, calls = getattr(owner, name), itertools.count(1)

    def stopping(*arguments):
        if next(calls) == at:
            raise KeyboardInterrupt
        return function(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, stopping)
        return main(command.split()) == 130


def test_a_stop_before_any_one_write_changes_nothing():
    run(f"{TRAIN} --out whole")
    for write in itertools.count(1):
        if not interrupted(f"{TRAIN} --out {write}", os, "replace", write):
            break
        run(f"{TRAIN} --out {write} --resume")
        assert_same_run(str(write), "whole")
    assert write > 12


@pytest.mark.parametrize(("activation", "step"), [("eelu", 2), ("eelu", 5), ("maxout", 5)])
def test_ctrl_c_says_how_to_go_on_and_the_data_may_move(activation, step, capsys):
    command = f"{TRAIN} --activation {activation}"
    run(f"{command} --out whole")
    assert interrupted(f"{command} --out run", training.Trainer, "step", step)
    assert "fourier-act train --resume run" in capsys.readouterr().err
    shutil.move("idx", "moved")
    run("train --resume run --data moved")
    assert ("Resuming run after epoch 1" in capsys.readouterr().out) == (step > 3)
    assert_same_run("run", "whole")


SMALL = {"width": 16, "depth": 1, "heads": 2, "size": 16, "patch": 8}


def test_a_run_with_the_largest_presets_augmentations_resumes(monkeypatch):
    monkeypatch.setitem(PRESETS, "vit-304m", PRESETS["vit-304m"].model_copy(update=SMALL))
    command = f"{TRAIN} --preset vit-304m --workers 0"
    run(f"{command} --out whole")
    assert interrupted(f"{command} --out run", training.Trainer, "step", 5)
    run("train --resume run --workers 1")
    assert_same_run("run", "whole")
    assert record("run", "settings.json")["recipe"]["mixup"] == 0.8
    assert [line["train"]["images"] for line in metrics("run")] == [45, 45]


def test_a_run_from_before_those_augmentations_goes_on_without_them(monkeypatch):
    """Its preset then had the recipe of vit-3m."""
    command = f"{TRAIN} --preset vit-304m --workers 0"
    with monkeypatch.context() as earlier:
        earlier.setitem(PRESETS, "vit-304m", PRESETS["vit-3m"].model_copy(update=SMALL))
        run(f"{command} --out whole")
        assert interrupted(f"{command} --out run", training.Trainer, "step", 5)
    settings = record("run", "settings.json")
    for field in ("crop_scale", "rand_augment", "erasing", "mixup", "cutmix"):
        del settings["recipe"][field]
    Path("run/settings.json").write_text(json.dumps(settings))
    run(f"{command} --out run --resume")
    assert_same_run("run", "whole")


def test_a_damaged_or_lost_checkpoint_is_named_and_nothing_starts_over(capsys):
    assert interrupted(f"{TRAIN} --out run", training.Trainer, "step", 5)
    kept = Path("run/last.pt").read_bytes()
    Path("run/resume.pt").write_bytes(kept[:1000])
    assert "run/resume.pt is damaged" in refusal("train --resume run", capsys)
    Path("run/resume.pt").unlink()
    assert "resume.pt is gone" in refusal("train --resume run", capsys)
    Path("run/settings.json").write_text("{}")
    assert "cannot read run/settings.json: preset" in refusal("train --resume run", capsys)
    assert Path("run/last.pt").read_bytes() == kept


def test_a_write_that_was_killed_is_cleared_away_and_nothing_else_is():
    Path("run").mkdir()
    with replacing("run/settings.json") as scratch:
        scratch.touch()
        shutil.copytree("run", "killed")
    run(f"{TRAIN} --activation gelu --out killed --resume")
    assert not Path("killed", scratch.parent.name).exists()
    mine = Path("killed/.settings/notes.txt")
    mine.parent.mkdir()
    mine.touch()
    run("train --resume killed")
    assert mine.exists()


def test_a_killed_process_resumes():
    command = f"{TRAIN} --epochs 15"
    with subprocess.Popen([sys.executable, "-m", "fourier_act", *command.split()]) as process:
        while process.poll() is None and not Path("runs/idx-1/metrics.jsonl").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not Path("runs/idx-1/result.json").exists()
    unfinished_write = Path("runs/idx-1", f".{'0' * 32}.tmp")
    unfinished_write.touch()
    run("train --resume runs/idx-1")
    run(f"{command} --out whole")
    assert_same_run("runs/idx-1", "whole")
    assert not unfinished_write.exists()


# Starting processes takes most of the time, so one launch runs several commands.
SEVERAL_COMMANDS = f"""
import itertools, os, torch.distributed as dist
from fourier_act.cli import main
from fourier_act.study.training import Trainer

dist.init_process_group("gloo")
assert main("{TRAIN} --dropout 0 --out two".split()) == 0
assert main("{TRAIN} --dropout 0 --out two".split()) == 1
assert main("{TRAIN} --curve imagenet --freeze --out frozen".split()) == 0
assert main("{TRAIN} --out whole".split()) == 0

step, calls = Trainer.step, itertools.count(1)
def stopping(*arguments):
    if next(calls) == 5:
        raise KeyboardInterrupt
    return step(*arguments)
Trainer.step = stopping
assert main("{TRAIN} --out stopped".split()) == 130
assert main("train --resume stopped".split()) == 0
dist.destroy_process_group()
"""


@pytest.mark.unsampled
def test_two_processes_train_as_one_and_resume():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    Path("commands.py").write_text(SEVERAL_COMMANDS)
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} commands.py"
    launched = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options.split()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert launched.returncode == 0, launched.stderr
    assert launched.stdout.count("float32, 2 processes") == 5
    assert not re.search("training.py:|Grad strides", launched.stderr)  # DDP's warnings
    assert_same_run("stopped", "whole")

    run(f"{TRAIN} --dropout 0 --out one")
    for one, two in zip(metrics("one"), metrics("two"), strict=True):
        for key in ("train", "validation", "coefficients"):
            assert one[key] == pytest.approx(two[key], rel=1e-5)
    assert record("two", "result.json")["last"] == pytest.approx(
        record("one", "result.json")["last"]
    )
    states = weights("two"), weights("one")
    for state in states:
        # The keys' bias cancels in the softmax, so its gradient is rounding, which Adam scales up.
        state["blocks.0.attn.qkv.bias"].chunk(3)[1].zero_()
    torch.testing.assert_close(*states, rtol=0, atol=1e-5)
