"""The cache of users' compiled activations: damaged files, and a compiler that is gone."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

import fourier_act as fa
from fourier_act import backends
from fourier_act.backends import cpu, cpu_compiler

pytestmark = pytest.mark.slow


@fa.activation()
def cube(x):
    return x * x * x


def forget():
    """As a new process would start."""
    backends.forget_choices()
    backends._warn_once.cache_clear()
    cpu_compiler.entry_point.cache_clear()


def check(dtype=torch.float32):
    x = torch.tensor([-2.0, 0.5], dtype=dtype, requires_grad=True)
    y = cube(x)
    assert (y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()) == ([-8, 0.125], [12, 0.75])


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    with pytest.MonkeyPatch.context() as patch, fa.use_backend("cpu"):
        patch.setenv("FOURIER_ACT_CACHE", str(folder))
        forget()
        check()
    return folder


@pytest.fixture
def library(warm, tmp_path, monkeypatch):
    """The float32 kernel, in a copy of the cache that was never loaded. There is no compiler."""
    cache = shutil.copytree(warm, tmp_path / "cache")
    monkeypatch.setenv("FOURIER_ACT_CACHE", str(cache))
    monkeypatch.setenv("CXX", str(tmp_path / "no-c++"))
    forget()
    (path,) = cache.glob("*/*.so")
    yield path
    forget()


def falls_back_with_one_warning(dtype):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(dtype)
        check(dtype)
    (warning,) = caught
    assert "plain" in str(warning.message)
    assert "no-c++" in str(warning.message)
    with fa.use_backend("cpu"), pytest.raises(fa.BackendUnavailable, match="the cpu backend"):
        check(dtype)


DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "zeroed inside": lambda content: content[:4096] + bytes(4096) + content[8192:],
    "another library": lambda content: Path(cpu._library().__file__).read_bytes(),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_library_is_built_again(library, damage, monkeypatch):
    sound = library.read_bytes()
    library.write_bytes(damage(sound))
    monkeypatch.setattr(cpu_compiler, "_compile", lambda *_: sound)  # which saves seconds
    with fa.use_backend("cpu"):
        check()
    assert library.read_bytes() == sound


def test_a_damaged_library_with_no_compiler_falls_back(library):
    library.write_bytes(library.read_bytes()[:5000])
    falls_back_with_one_warning(torch.float32)


def test_the_library_of_another_formula_is_not_taken(library):
    @fa.activation()
    def square(x):
        return x * x

    with fa.use_backend("cpu"), pytest.raises(fa.BackendUnavailable):
        square(torch.ones(1))
    (folder,) = set(library.parents[1].iterdir()) - {library.parent}
    shutil.copy(library, folder)
    with pytest.warns(RuntimeWarning, match="plain"):
        assert square(torch.tensor(3.0)) == 9


def test_a_library_that_this_system_cannot_load_is_passed_over(library, monkeypatch):
    sound = library.read_bytes()
    library.unlink()
    monkeypatch.setattr(cpu_compiler, "_compile", lambda *_: b"for another system")
    with fa.use_backend("cpu"):
        with pytest.raises(fa.BackendUnavailable):
            check()
        monkeypatch.setattr(cpu_compiler, "_compile", lambda *_: sound)
        check()


def test_a_warm_cache_needs_no_compiler_even_if_its_header_is_damaged(library):
    library.with_name("generated_functors.h").write_text("cut sh")
    with fa.use_backend("cpu"):
        check()
        check(torch.bfloat16)


def test_a_dtype_that_is_not_in_the_cache_falls_back(library):
    check()
    falls_back_with_one_warning(torch.float64)


def test_an_instruction_set_that_is_not_in_the_cache_falls_back(library):
    if cpu.instruction_set() == "baseline":
        pytest.skip("this processor has one instruction set")
    check()
    with cpu.use_instruction_set("baseline"):
        falls_back_with_one_warning(torch.float32)
    with fa.use_backend("cpu"):
        check()


def test_the_target_that_is_prepared_is_the_one_that_the_kernel_asks_for(library, monkeypatch):
    asked = []

    def entry_point(functor, target):
        asked.append(target)
        if len(asked) % 2 == 0:
            raise InterruptedError

    entry_point.cache_clear = cpu_compiler.entry_point.cache_clear
    monkeypatch.setattr(cpu_compiler, "entry_point", entry_point)
    for name in cpu.instruction_sets():
        for dtype in (torch.float32, torch.float64):
            with cpu.use_instruction_set(name), pytest.raises(InterruptedError):
                check(dtype)
    assert asked[::2] == asked[1::2]
