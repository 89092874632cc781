"""Runs a test file's `check_` functions on two gloo ranks, in one launch of torchrun.

They are one test to pytest, whose workers would otherwise each pay for a launch. To run only some,
list their names in the environment variable CHECKS.
"""

import copy
import os
import runpy
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fourier_act.ops.distributed import full_value

RANKS = 2
TESTS = Path(__file__).parents[1]


def run_checks(file, folder):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "support.ranks", str(file)]
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment = {**os.environ, **settings, "PYTHONPATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    failures = "".join(path.read_text() for path in sorted(Path(folder).glob("rank*.failures")))
    if failures or done.returncode:
        pytest.fail(failures or done.stderr[-4000:], pytrace=False)


def on_each_rank(tensor):
    found = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(found, tensor.detach().contiguous())
    return found


def assert_same_on_all_ranks(tensor):
    first, *others = on_each_rank(tensor)
    assert all(torch.equal(first, other) for other in others)


def with_twin(model):
    """The model, and a copy that stays in one process."""
    return model, copy.deepcopy(model)


def assert_same_gradients(model, twin, **tolerances):
    found, expected = (
        [full_value(p.grad) for p in each.parameters() if p.requires_grad] for each in (model, twin)
    )
    assert all(gradient is not None for gradient in expected)
    torch.testing.assert_close(found, expected, **tolerances)


def _main(file):
    from support.backends import running_on

    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    namespace, rank = runpy.run_path(file), dist.get_rank()
    names = os.environ.get("CHECKS", "").split() or namespace
    checks = [name for name in names if name.startswith("check_") and name in namespace]
    assert checks, f"{file} has no such check"
    for name in checks:
        torch.manual_seed(0)
        try:
            with running_on("cpu"):
                namespace[name]()
        except (Exception, pytest.fail.Exception):
            with open(f"rank{rank}.failures", "a") as failures:
                print(f"{name}, on rank {rank}:\n{traceback.format_exc()}", file=failures)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
