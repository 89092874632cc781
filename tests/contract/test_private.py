"""Each private part of PyTorch does what we take it to, and we get by when one is gone."""

import ast
import builtins
import copy
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

NOT_PYTORCHS = {
    *("_asdict", "_fields", "_make", "_replace"),  # of a named tuple
    "_SubParsersAction",  # argparse's
    "_print",  # SymPy's
    "_pos_embed",  # timm's
    "_is_hf_initialized",  # transformers'
}


@pytest.fixture
def private():
    from fourier_act.contract import private

    return private


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@pytest.mark.slow
def test_no_other_file_names_a_private_part(private):
    package = Path(private.__file__).parents[1]
    paths = [path for path in package.rglob("*.py") if path != Path(private.__file__)]
    nodes = [(p, n) for p in paths for n in ast.walk(ast.parse(p.read_text(encoding="utf-8")))]
    ours, foreign = set(NOT_PYTORCHS), set()
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    for path, node in nodes:
        names = []
        if isinstance(node, ast.Attribute) and node.attr not in ours:
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        foreign |= {f"{path.relative_to(package)}: {name}" for name in filter(is_private, names)}
    assert not sorted(foreign)


def test_this_torch_has_them_all(private):
    assert not private.MISSING


def test_the_innermost_saved_tensor_hooks(private):
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert private.saved_tensor_hooks() == (abs, repr)
    assert private.saved_tensor_hooks() is None


def test_whether_a_function_is_running(private):
    seen = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(private.may_be_in_a_function())
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(private.may_be_in_a_function()) or x, x, use_reentrant=True)
    assert seen == [False, False, False, True]


def test_what_is_in_memory(private):
    dense, zero = torch.ones(2, 2), torch._efficientzerotensor(2)
    for has_storage in (private.has_storage, private._storage_is_readable):
        assert [has_storage(each) for each in (dense, dense.to_sparse())] == [True, False]
    for is_zero in (private.is_lazy_zero, private._storage_is_absent):
        assert [is_zero(each) for each in (dense, dense.to("meta"), zero)] == [False, False, True]


def test_the_transparent_subclasses(private):
    from torch._subclasses import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    kinds = FakeTensor, FunctionalTensor, AsyncCollectiveTensor
    assert tuple(kind.__name__ for kind in kinds) == private.TRANSPARENT_SUBCLASSES


def test_version(private):
    x = torch.ones(2)
    before = private.version(x)
    assert private.version(x[:1].add_(1)) == private.version(x) == before + 1
    with torch.inference_mode():
        assert private.version(torch.ones(2)) is None


def test_jagged_details(private):
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(5, 3)], layout=torch.jagged)
    assert private.jagged_details(x) == (1, 2, 5)
    with pytest.raises(RuntimeError, match="jagged input needs PyTorch's _ragged_idx"):
        private.jagged_details(object())


def test_dispatch_modes(private):
    with FlopCounterMode(display=False):
        assert private.count_dispatch_modes()
        with private.without_dispatch_modes():
            assert not private.count_dispatch_modes()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_who_is_watching(private):
    class Probe(nn.Module):
        def forward(self, x):
            return x + int(private.transforming()) + 2 * int(private.exporting())

    probe, x = Probe(), torch.zeros(1)
    assert probe(x) == torch.compile(probe, backend="eager", fullgraph=True)(x) == 0
    assert torch.vmap(probe)(x) == 1
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert torch.jit.trace(probe, x, check_trace=False)(x) == 1
    with forward_ad.dual_level():
        assert probe(x) == 1
    for strict in (False, True):
        assert torch.export.export(probe, (x,), strict=strict).module()(x) == 3


@pytest.mark.slow
def test_constant_result_is_what_pytorch_does(private):
    ours, theirs = private.constant_result, torch.compiler.assume_constant_result
    assert vars(ours(lambda: 1)) == vars(theirs(lambda: 1)) != {}


def test_quick_apply(private):
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones((), requires_grad=True)
    y = private.quick_apply(Double)(x)
    assert (y, *torch.autograd.grad(y, x)) == (2, 2)


def test_modules(private):
    module = nn.Module()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert [private.is_persistent(module, name) for name in ("kept", "scratch")] == [True, False]
    assert not private.has_hooks(module)
    with module.register_forward_hook(print):
        assert private.has_hooks(module)
    module = private.KeepsFloat32()
    module.register_buffer("kept", torch.ones(1))
    assert module.half().kept.dtype == torch.float32


def test_unsaved_buffers(private):
    module, twin, holder = nn.Module(), nn.Module(), mock.Mock()
    for each in (module, twin):
        private.share_unsaved_names(each, holder)
    module.register_buffer("scratch", None, persistent=False)
    assert private.buffers(module) == {"scratch": None}
    assert not private.is_persistent(twin, "scratch")


def test_submodules_and_copies_without_hooks(private):
    module = nn.Sequential(shared := nn.ReLU(), shared, None)
    assert private.children(module) == {"0": shared, "1": shared, "2": None}
    module.register_forward_hook(print)
    private.drop_hooks(twin := copy.copy(module))
    assert [private.has_hooks(each) for each in (module, twin)] == [True, False]
    for function in (private.children, private.drop_hooks):
        with pytest.raises(RuntimeError, match="patch needs PyTorch's _"):
            function(object())


def test_ddp_and_fsdp(private, tmp_path, monkeypatch):
    from torch import distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        layer, seen = nn.Linear(2, 2), []
        with layer.register_forward_pre_hook(lambda *_: seen.append(private.running_ddp())):
            nn.parallel.DistributedDataParallel(layer)(x := torch.ones(2))
            layer(x)
        assert [seen[0][0], set(seen[0][1]), seen[1]] == [layer, set(layer.parameters()), None]

        layer = nn.Linear(2, 2)
        assert not private.is_fsdp_managed(layer)
        hooks = private.FsdpHooks(fully_shard(layer, mesh=init_device_mesh("cpu", (1,))))
        assert private.is_fsdp_managed(layer)
        assert not private.has_hooks(layer)
        assert not hooks.has_root()
        hooks.before()
        assert type(layer.weight) is nn.Parameter  # gathered
        hooks.after(layer(x)).sum().backward()
        assert hooks.has_root()
        assert layer.weight.grad.full_tensor().all()
    finally:
        dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="shard_activations needs PyTorch's _get_fsdp_state"):
        private.FsdpHooks(nn.Linear(2, 2))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this PyTorch has no CUDA")
def test_the_quick_cuda_calls_exist(private):
    assert not {private._enter_device, private._current_stream} & set(private.cuda_calls())


def _ordinary_calls():
    import fourier_act as fa

    torch.manual_seed(0)
    curve = fa.FourierActivation()
    model = nn.Sequential(fa.FeedForward(4, 8, curve), fa.GatedFFN(4, 8), fa.MPELU(4), curve)
    model.load_state_dict(model.state_dict())
    y = model(torch.randn(3, 4))
    return torch.cat([y.flatten(), *torch.autograd.grad(y.sum(), curve.coefficients)]).tolist()


def _results_without(name):
    """In a copy of this process, which has yet to import the library."""
    import multiprocessing

    def hiding(owner, attribute, has=hasattr):
        if not sys._getframe(1).f_code.co_filename.endswith("private.py"):
            return has(owner, attribute)
        asked.append(attribute)
        return attribute != name and has(owner, attribute)

    def run():
        with mock.patch.object(builtins, "hasattr", hiding), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results.put((_ordinary_calls(), asked))

    context, asked = multiprocessing.get_context("fork"), []
    results = context.SimpleQueue()
    process = context.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0, name
    return results.get()


@pytest.mark.slow
def test_an_ordinary_call_works_without_any_one_of_them():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"_has_storage", "_forward_hooks", "_backward_cls"} <= set(done.stdout.split())


if __name__ == "__main__":
    import scipy.integrate  # noqa: F401  (once, and not in each copy)

    torch.set_num_threads(1)
    expected, names = _results_without(None)
    for hidden in dict.fromkeys(names):
        torch.testing.assert_close(_results_without(hidden)[0], expected, rtol=1e-4, atol=1e-5)
        print(hidden)
