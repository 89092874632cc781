"""Builds the native libraries, without torch. docs/reference.md lists the settings."""

import importlib.util
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup

ROOT = Path(__file__).resolve().parent

# The build imports the package's generators, but its __init__.py needs torch: stand in for it.
package = importlib.util.module_from_spec(ModuleSpec("fourier_act", None, is_package=True))
package.__path__ = [str(ROOT / "fourier_act")]
sys.modules["fourier_act"] = package
sys.path.insert(0, str(ROOT / "scripts"))

from build_support.command import RECIPES, BuildLibraries  # noqa: E402

# Free-threaded Python has no stable ABI, and setuptools refuses the tag there.
wheel_options = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp310"}

# Setuptools ships whatever an earlier build left in its folder, so each build gets a new one.
with TemporaryDirectory(prefix="fourier-act-build-") as staging:
    setup(
        packages=[
            *find_packages(include=["fourier_act", "fourier_act.*"]),
            *find_packages("kernels"),
            "fourier_act.csrc",  # Users' own activations are compiled against it.
        ],
        package_dir={
            "fourier_act": "fourier_act",
            "fourier_act.csrc": "csrc",
            "fourier_act_triton": "kernels/fourier_act_triton",
        },
        package_data={
            "": ["py.typed"],
            "fourier_act.study.explore": ["page.*"],
            "fourier_act.csrc": ["**/*.h", "**/*.cpp", "**/*.cu", "**/*.cuh"],
        },
        ext_modules=[Extension(name, [], optional=True, py_limited_api=True) for name in RECIPES],
        cmdclass={"build_ext": BuildLibraries},
        options={"build": {"build_base": staging}, "bdist_wheel": wheel_options},
    )
