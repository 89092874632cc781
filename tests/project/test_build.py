"""Whole builds of a copy of the sources. Stand-in compilers keep them quick."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from support.paths import ROOT

from fourier_act import toolchain

FOLDERS = ["csrc", "fourier_act", "kernels", "scripts"]
FILES = ["LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"]
CPU, CUDA = "fourier_act/_cpu.abi3.so", "fourier_act/_cuda.abi3.so"

# Answers the build's questions, then runs `compile` with the file to write in $output.
COMPILER = """#!/bin/sh
case "$1" in --version | -dumpmachine | --list-gpu-arch) echo x86_64-compute_90; exit ;; esac
for output; do :; done
{compile}
"""
WORKS = 'echo fresh > "$output"'
FAILS = "echo 'In file included from x.h'; echo 'x.h:1: error: unsupported GNU version'; exit 1"

pytestmark = pytest.mark.slow


class Project:
    """A source tree, built as pip builds it, but with torch hidden."""

    def __init__(self, folder):
        self.folder = folder
        self.source = folder / "source"
        leftovers = shutil.ignore_patterns("*.so", "*.pyi", "*.not-built", "__pycache__")
        for name in FOLDERS:
            shutil.copytree(ROOT / name, self.source / name, ignore=leftovers)
        for name in FILES:
            shutil.copy(ROOT / name, self.source)

    def compiler(self, name, compile):
        path = self.folder / name
        if compile is None:
            return str(path.with_name(f"no-{name}"))
        path.write_text(COMPILER.format(compile=compile))
        path.chmod(0o755)
        return str(path)

    def run(self, hook, cxx=None, nvcc=None, **settings):
        code = (
            "import sys; sys.modules['torch'] = None; from setuptools import build_meta; "
            f"print(build_meta.build_{hook}('dist'))"
        )
        environment = os.environ | {
            "CXX": self.compiler("c++", cxx),
            "CUDACXX": self.compiler("nvcc", nvcc),
            "FOURIER_ACT_BUILD_CUDA": "1",
            "TORCH_CUDA_ARCH_LIST": "9.0",
            **settings,
        }
        command = [sys.executable, "-c", code]
        return subprocess.run(
            command, cwd=self.source, env=environment, capture_output=True, text=True
        )

    def build(self, hook, **options):
        result = self.run(hook, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return self.source / "dist" / result.stdout.split()[-1]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_build_requires_no_torch():
    line = re.search(r"^requires = .*", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[0]
    requirements = re.findall(r'"(.*?)"', line)
    assert [re.match(r"\w+", entry)[0] for entry in requirements] == ["setuptools", "sympy"]
    assert all(f'"{entry}"' in (ROOT / "scripts/install").read_text() for entry in requirements)


def test_an_sdist_installs_with_no_compiler_and_says_why_it_is_slow(project, tmp_path):
    (project.source / CPU).write_text("from an editable install")
    sdist = project.build("sdist")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]
    subprocess.run(["tar", "-xf", sdist, "-C", tmp_path], check=True)
    project.source = next(tmp_path.glob("fourier_act-*"))

    wheel = project.build("wheel")
    assert "-cp310-abi3-" in wheel.name
    assert set(contents(wheel)) >= {
        "fourier_act/py.typed",
        "fourier_act/modules/catalogue.pyi",
        "fourier_act/modules/functions.pyi",
        "fourier_act_triton/__init__.py",
        "fourier_act_triton/py.typed",
    }
    site = tmp_path / "site"
    shutil.unpack_archive(wheel, site, "zip")
    code = """
import sys
# An editable install would lend this copy its own library.
sys.meta_path = [finder for finder in sys.meta_path if "__editable__" not in repr(finder)]
import torch
import fourier_act as fa
from fourier_act import toolchain
activation = fa.FourierActivation(1, init=[1.0, 2.0, 3.0])
print(toolchain.CSRC, toolchain.source_hash(), fa.backend_for("cpu"), sep="\\n")
print(activation(torch.zeros(3)).sum().item())
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=site, capture_output=True, text=True)
    expected = [str(site / "fourier_act/csrc"), toolchain.source_hash(), "reference", "9.0"]
    assert result.stdout.splitlines() == expected, result.stderr
    assert result.stderr.count("no-c++ could not be run") == 1


@pytest.mark.parametrize(
    ("nvcc", "reason"),
    [(FAILS, "nvcc failed (x.h:1: error: unsupported GNU version)"), (":", "wrote no library")],
    ids=["fails", "writes nothing"],
)
def test_a_broken_nvcc_costs_only_the_cuda_library(project, nvcc, reason):
    files = contents(project.build("wheel", cxx=WORKS, nvcc=nvcc))
    assert files[CPU] == b"fresh\n"
    assert CUDA not in files
    assert reason in files["fourier_act/_cuda.not-built"].decode()
    assert "fourier_act/_cpu.not-built" not in files


def test_a_library_is_reused_until_its_sources_change_and_never_after(project):
    note = project.source / "fourier_act/_cpu.not-built"
    note.write_text("from an earlier build")
    project.build("editable", cxx=WORKS, nvcc=WORKS)
    assert (project.source / CPU).read_text() == (project.source / CUDA).read_text() == "fresh\n"
    assert (project.source / "fourier_act/modules/functions.pyi").is_file()
    assert not note.exists()

    files = contents(project.build("wheel", cxx=FAILS, nvcc=None))
    assert files[CPU] == b"fresh\n"
    assert CUDA not in files

    with (project.source / "csrc/call.h").open("a") as header:
        header.write("// changed\n")
    project.build("editable", cxx=FAILS, nvcc=FAILS)
    assert not list((project.source / "fourier_act").glob("*.so"))
    assert "unsupported GNU version" in note.read_text()


def test_the_libraries_have_the_names_that_every_python_looks_for(project):
    suffix = ".abi3-x86_64-linux-gnu.so"  # setuptools' choice on Python 3.15
    options = {"cxx": WORKS, "nvcc": WORKS, "SETUPTOOLS_EXT_SUFFIX": suffix}
    files = contents(project.build("wheel", **options))
    assert {name for name in files if name.endswith(".so")} == {CPU, CUDA}

    (project.source / f"fourier_act/_cpu{suffix}").write_text("from an earlier build")
    project.build("editable", **options)
    assert set(project.source.glob("*/*.so")) == {project.source / CPU, project.source / CUDA}


def test_a_bad_setting_stops_the_build_before_it_changes_anything(project):
    (project.source / CPU).write_text("earlier")
    result = project.run("editable", cxx=WORKS, nvcc=WORKS, TORCH_CUDA_ARCH_LIST="H100")
    assert result.returncode
    assert "TORCH_CUDA_ARCH_LIST must be" in result.stderr
    assert (project.source / CPU).read_text() == "earlier"
