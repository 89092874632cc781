"""The setuptools command that puts the libraries and the generated stubs into the package."""

from pathlib import Path

from setuptools.command.build_ext import build_ext
from setuptools.errors import OptionError

from build_support import libraries, recipes, tools
from fourier_act.atomic import replacing
from fourier_act.codegen.stubs import stubs

RECIPES = {"fourier_act._cpu": recipes.cpu, "fourier_act._cuda": recipes.cuda}


class BuildLibraries(build_ext):
    """A library that cannot be built is replaced by a note of why, and the install goes on."""

    def initialize_options(self) -> None:
        super().initialize_options()
        self.written: list[str] = []

    def run(self) -> None:
        outcomes: dict[str, recipes.Recipe | tools.NotBuilt] = {}
        # Every setting is checked before anything is compiled or removed.
        try:
            jobs = tools.job_count()
            for name, recipe in RECIPES.items():
                try:
                    outcomes[name] = recipe()
                except tools.NotBuilt as reason:
                    outcomes[name] = reason
        except ValueError as error:
            raise OptionError(str(error)) from error

        for path, text in stubs().items():
            self._write(path, text.encode())
        for name, outcome in outcomes.items():
            self._install(name, outcome, jobs)

    def _install(self, name: str, recipe: recipes.Recipe | tools.NotBuilt, jobs: int) -> None:
        stem = name.replace(".", "/")
        # Not setuptools' name, which from Python 3.15 has a suffix that older ones do not look for.
        library = f"{stem}.abi3.so"
        note = f"{stem}.not-built"  # backends/native.py reads it.
        # An earlier library with a longer suffix would be imported in place of this one.
        for earlier in [*self._destination(".").glob(f"{stem}.*so"), self._destination(note)]:
            earlier.unlink(missing_ok=True)
        try:
            if isinstance(recipe, tools.NotBuilt):
                raise recipe
            built = libraries.build(name, recipe, jobs) / recipes.LIBRARY
            self._write(library, built.read_bytes(), mode=0o755)
        except tools.NotBuilt as reason:
            self.warn(f"{name} was not built: {reason}")
            self._write(note, str(reason).encode(errors="replace"))

    def _destination(self, path: str) -> Path:
        return Path(path) if self.inplace else Path(self.build_lib, path)

    def _write(self, path: str, content: bytes, mode: int = 0o644) -> None:
        self._destination(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._destination(path)) as scratch:
            scratch.write_bytes(content)
            scratch.chmod(mode)
        self.written.append(path)

    def get_outputs(self) -> list[str]:
        return [str(Path(self.build_lib, path)) for path in self.written]

    def get_output_mapping(self) -> dict[str, str]:
        return dict(zip(self.get_outputs(), self.written, strict=True)) if self.inplace else {}
