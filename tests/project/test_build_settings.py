"""How the build reads its environment. Nothing is compiled here."""

import os
import shutil

import pytest

from build_support import architectures, recipes, tools
from build_support.architectures import Architecture

KNOWN = [75, 80, 86, 89, 90, 100, 120]
USUAL = ["sm_80", "sm_90", "sm_100", "sm_120", "compute_80"]
SETTINGS = ["CXX", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN", "MAX_JOBS"]
SETTINGS += ["TORCH_CUDA_ARCH_LIST", "FOURIER_ACT_BUILD_CUDA"]


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Clears the settings, puts a stand-in nvcc alone on PATH, and writes further programs."""

    def write(name, script):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    write("nvcc", "echo " + " ".join(f"compute_{number}" for number in KNOWN))
    return write


def codes(flags):
    return [flag.partition(",code=")[2] for flag in flags if flag.startswith("-gencode")]


@pytest.mark.parametrize(
    "text",
    ["8.0;9.0+PTX", "8.0 9.0+PTX", " 8.0; 9.0+ptx;", "8.0,9.0+PTX", '"8.0 Hopper"', "sm_80 90+PTX"],
)
def test_spellings_of_one_list(text):
    assert architectures.parse(text) == [Architecture(80), Architecture(90, ptx=True)]


@pytest.mark.parametrize("text", ["8", "10", "8.0.1", "8.0+", "9.0b", "H100", "8.0;;all"])
def test_a_malformed_list_is_refused(text):
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST must be .*8\.0;9\.0"):
        architectures.parse(text)


@pytest.mark.parametrize("text", ["7.5;8.6+PTX", "9.0a 10.0a+PTX", "12.0", "Ampere;Ada", "Volta"])
def test_flags_are_those_of_torch(text, monkeypatch):
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    flags = architectures.gencode_flags(architectures.parse(text), [70, *KNOWN])
    assert sorted(flags) == _get_cuda_arch_flags()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5.0;7.0+PTX;8.0", ["sm_80"]),
        ("10.3a", ["sm_100", "compute_100"]),
        ("9.0 9.0 Hopper", ["sm_90", "compute_90"]),
    ],
)
def test_a_list_is_fitted_to_the_compiler(text, expected):
    assert codes(architectures.gencode_flags(architectures.parse(text), KNOWN)) == expected


@pytest.mark.parametrize(
    ("setting", "nvidia_smi", "expected"),
    [
        ("", None, USUAL),
        ("", "echo no driver; exit 9", USUAL),
        ("", "echo 12.0; echo 8.6; echo 8.6", ["sm_86", "sm_120", "compute_120"]),
        ("native", "echo 8.9", ["sm_89", "compute_89"]),
        ("8.0", "echo 8.9", ["sm_80"]),
    ],
)
def test_the_architectures_that_are_compiled(program, monkeypatch, setting, nvidia_smi, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", setting)
    if nvidia_smi:
        program("nvidia-smi", nvidia_smi)
    *kernels, _binding = recipes.cuda().compile
    assert kernels
    assert all(codes(command) == expected for command in kernels)


def test_with_no_gpu_in_sight_one_ptx_serves_every_architecture(program):
    flags = [flag for flag in recipes.cuda().compile[0] if flag.startswith("-gencode")]
    assert {flag.partition(",")[0] for flag in flags} == {"-gencode=arch=compute_80"}
    program("nvcc", "echo compute_70 compute_80")
    assert codes(recipes.cuda().compile[0]) == ["sm_80", "compute_80"]
    program("nvcc", "echo compute_70")
    with pytest.raises(tools.NotBuilt, match="none of the architectures"):
        recipes.cuda()


def test_an_nvcc_too_new_for_every_architecture(program, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Pascal")
    with pytest.raises(tools.NotBuilt, match="none of the architectures Pascal"):
        recipes.cuda()


def test_where_nvcc_is_looked_for(program, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    assert recipes.cuda().link[0] == str(tmp_path / "nvcc")
    in_home = program("toolkit/bin/nvcc", "echo compute_90")
    assert recipes.cuda().link[0] == in_home
    named = program("chosen", "echo compute_90")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDACXX", "./chosen")
    assert os.path.samefile(recipes.cuda().link[0], named)
    assert os.path.isabs(recipes.cuda().link[0])


@pytest.mark.parametrize(
    ("recipe", "reason"), [(recipes.cpu, r"no C\+\+ compiler"), (recipes.cuda, "nvcc was not")]
)
def test_a_missing_compiler(program, monkeypatch, recipe, reason):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(tools.NotBuilt, match=reason):
        recipe()


def test_a_compiler_that_hangs(program, monkeypatch):
    monkeypatch.setattr(tools, "QUERY_SECONDS", 0.1)
    program("nvcc", "exec /bin/sleep 60")
    with pytest.raises(tools.NotBuilt, match="gave no answer"):
        recipes.cuda()


def test_cuda_can_be_left_out(program, monkeypatch):
    monkeypatch.setenv("FOURIER_ACT_BUILD_CUDA", "0")
    with pytest.raises(tools.NotBuilt, match="FOURIER_ACT_BUILD_CUDA was 0"):
        recipes.cuda()
    monkeypatch.setenv("FOURIER_ACT_BUILD_CUDA", "off")
    with pytest.raises(ValueError, match="FOURIER_ACT_BUILD_CUDA must be 0 or 1"):
        recipes.cuda()


@pytest.mark.parametrize(
    ("machine", "targets"),
    [
        ("x86_64", ["float64", "baseline", "avx2", "avx512", "float64_avx2", "float64_avx512"]),
        ("aarch64", ["float64", "baseline"]),
    ],
)
def test_cxx_decides_the_targets_and_flags_do_not_leak(program, monkeypatch, machine, targets):
    program("launcher", f"echo {machine}-linux-gnu")
    monkeypatch.setenv("CXX", "launcher g++")
    for name in ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"):
        monkeypatch.setenv(name, "-march=native -ffast-math")
    recipe = recipes.cpu()
    assert [command[-1] for command in recipe.compile[:-1]] == [f"{name}.o" for name in targets]
    for command in [*recipe.compile, recipe.link]:
        assert command[:2] == ["launcher", "g++"]
        assert not {"-march=native", "-ffast-math", "-O3"} & set(command)


def test_max_jobs(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "3")
    assert tools.job_count() == 3
    for text in ("0", "-1", "many"):
        monkeypatch.setenv("MAX_JOBS", text)
        with pytest.raises(ValueError, match="MAX_JOBS must be a positive integer"):
            tools.job_count()
