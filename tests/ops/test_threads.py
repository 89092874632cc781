"""Calls from several Python threads at once."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cases import KINDS
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fourier_act as fa

THREADS = 4


def together(function, arguments):
    start = threading.Barrier(len(arguments))

    def run(argument):
        start.wait()
        return function(argument)

    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(run, arguments))


@pytest.fixture
def two_kernel_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_kernel_threads")
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_threads_that_share_modules_get_the_bits_of_one_thread(backend):
    modules = [case.build(channels=64) for case in KINDS if not case.training]

    def work(x):
        found = []
        with fa.use_backend(backend.name):
            for module in modules * 3:
                output = module(x)
                found += [output, *torch.autograd.grad(output, [x, *module.parameters()], x)]
        return found

    # Each is large enough for the kernels' own threads, and needs a workspace of another size.
    inputs = [torch.randn(600 * (n + 1), 64, requires_grad=True) for n in range(THREADS)]
    for found, x in zip(together(work, inputs), inputs, strict=True):
        assert all(map(torch.equal, found, work(x)))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_shared_curve_accumulates_every_threads_gradient(reentrant):
    curve = fa.FourierActivation(dtype=torch.float64)
    model = nn.Sequential(fa.FeedForward(8, 32, curve), curve, fa.GatedFFN(8, 32, curve)).double()
    inputs = [torch.randn(50, 8, dtype=torch.float64, requires_grad=True) for _ in range(THREADS)]
    (expected,) = torch.autograd.grad(model(torch.cat(inputs)).sum(), curve.coefficients)

    def work(x):
        output = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        output.sum().backward()

    together(work, inputs)
    torch.testing.assert_close(curve.coefficients.grad, expected)


def test_the_choice_of_backend_belongs_to_its_thread():
    inside = threading.Barrier(2)

    def work(name):
        with fa.use_backend(name):
            inside.wait()
            chosen = fa.backend_for("cpu")
            inside.wait()
        return chosen

    assert together(work, ["reference", "cpu"]) == ["reference", "cpu"]


def test_another_threads_transform_or_compilation_changes_no_result():
    block, x = fa.GatedFFN(4, 8, "fourier", bias=True), torch.randn(3, 4)
    found = []

    def gradients():
        return torch.autograd.grad(block(x).square().sum(), list(block.parameters()))

    def in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(gradients).result())

    def compiler(graph, inputs):
        in_another_thread()
        return graph

    with forward_ad.dual_level():
        in_another_thread()
    torch.compile(lambda x: x + 1, backend=compiler)(x)
    torch.testing.assert_close(found, [gradients()] * 2)


FIRST_CALLS = """
import threading
from concurrent.futures import ThreadPoolExecutor
import torch
import fourier_act as fa

x, start = torch.linspace(-3, 3, 99), threading.Barrier(6)

def work(name):
    start.wait()
    with fa.use_backend("cpu"):
        return fa.get_activation(name)(x), fa.functional.gated(x, x, name)

names = ["fourier", "raf", "pelu"] * 2
with ThreadPoolExecutor(6) as pool:
    found = list(pool.map(work, names))
for name, (value, gated) in zip(names, found):
    expected = fa.get_activation(name)(x)
    torch.testing.assert_close((value, gated), (expected, expected * x))
"""


@pytest.mark.slow
def test_first_calls_may_race_to_load_the_library():
    subprocess.run([sys.executable, "-c", FIRST_CALLS], check=True, timeout=300)
