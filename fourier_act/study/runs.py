"""A run's folder. Every file in it is replaced whole or not at all."""

import io
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from filelock import FileLock, Timeout
from pydantic import ValidationError

from fourier_act.atomic import write_atomically
from fourier_act.curves.curve import Curve
from fourier_act.curves.files import write_curve
from fourier_act.curves.limits import parse_json, read_at_most
from fourier_act.study.errors import StudyError
from fourier_act.study.recipes import Record
from fourier_act.study.settings import Settings

RUNS = Path("runs")
SETTINGS, METRICS, RESULT = "settings.json", "metrics.jsonl", "result.json"
RESUME, BEST, LAST = "resume.pt", "best.pt", "last.pt"
CURVE, ACTIVATIONS, PICTURE = "curve.json", "activations.pt", "curve.png"
_FILES = {SETTINGS, METRICS, RESULT, RESUME, BEST, LAST, CURVE, ACTIVATIONS, PICTURE}
_LOCK = ".lock"

AnyRecord = TypeVar("AnyRecord", bound=Record)
State = dict[str, Any]


class Score(Record):
    loss: float
    accuracy: float  # from 0 to 1
    images: int


class Epoch(Record):
    """One line of metrics.jsonl."""

    epoch: int
    train: Score
    validation: Score
    learning_rate: float  # of the epoch's last step
    coefficients: tuple[float, ...] | None
    seconds: float  # of training, without validation
    data_seconds: float  # the part of those spent waiting for batches


class Result(Record):
    """The test set's scores."""

    best: Score
    last: Score
    best_epoch: int
    parameters: int
    test_digest: str


class Checkpoint(NamedTuple):
    """All that a run needs to go on. Its other files are copies from this, and written after it."""

    history: list[Epoch]
    last: State
    best: State
    optimizer: State
    # By epoch, the state of activations that `Epoch.coefficients` cannot hold. Not in release 0.1.
    activations: dict[int, State] | None = None


def best_epoch(history: list[Epoch]) -> Epoch:
    """By validation accuracy, and among equals by validation loss."""
    return max(history, key=lambda epoch: (epoch.validation.accuracy, -epoch.validation.loss))


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def started(self) -> bool:
        return (self.folder / SETTINGS).exists()

    def settings(self) -> Settings:
        if not self.started:
            raise StudyError(f"{self.folder} is not a run: it has no {SETTINGS}")
        return self._parse(Settings, SETTINGS, self._read(SETTINGS))

    def history(self) -> list[Epoch]:
        lines = self._read(METRICS).splitlines() if (self.folder / METRICS).exists() else []
        return [self._parse(Epoch, METRICS, line) for line in lines if line.strip()]

    def result(self) -> Result | None:
        finished = (self.folder / RESULT).exists()
        return self._parse(Result, RESULT, self._read(RESULT)) if finished else None

    def curves(self) -> list[Curve]:
        """The Fourier series at the start and after each epoch. Empty for other activations."""
        start = self.settings().activation.start
        if start is None:
            return []
        rows = (epoch.coefficients for epoch in self.history())
        return [start, *(replace(start, coefficients=np.array(row)) for row in rows if row)]

    def checkpoint(self) -> Checkpoint | None:
        path = self.folder / RESUME
        if not path.exists():
            if (self.folder / METRICS).exists():
                raise StudyError(f"{self.folder} cannot be resumed: its {RESUME} is gone")
            return None
        with reading(path) as content:
            saved = Checkpoint(**content)
            return saved._replace(history=list(map(Epoch.model_validate, saved.history)))

    def write(self, name: str, record: Record) -> None:
        text = json.dumps(record.model_dump(), indent=2, ensure_ascii=False)
        # A path's bytes that are not UTF-8 become JSON escapes, which read back as the same path.
        write_atomically(self.folder / name, f"{text}\n".encode(errors="backslashreplace"))

    def save(self, checkpoint: Checkpoint) -> None:
        history = [epoch.model_dump() for epoch in checkpoint.history]
        self._write_tensors(RESUME, checkpoint._asdict() | {"history": history})
        self.publish(checkpoint)

    def publish(self, checkpoint: Checkpoint) -> None:
        self._write_tensors(BEST, checkpoint.best)
        self._write_tensors(LAST, checkpoint.last)
        if checkpoint.activations:
            self._write_tensors(ACTIVATIONS, checkpoint.activations)
        lines = "".join(f"{epoch.model_dump_json()}\n" for epoch in checkpoint.history)
        write_atomically(self.folder / METRICS, lines.encode())
        if curves := self.curves():
            write_curve(self.folder / CURVE, curves[-1])

    def _write_tensors(self, name: str, state: object) -> None:
        content = io.BytesIO()
        torch.save(state, content)
        write_atomically(self.folder / name, content.getvalue())

    def _read(self, name: str) -> bytes:
        try:
            with (self.folder / name).open("rb") as file:
                return read_at_most(file)
        except ValueError as error:
            raise StudyError(f"cannot read {self.folder / name}: {error}") from error

    def _parse(self, kind: type[AnyRecord], name: str, content: bytes) -> AnyRecord:
        try:
            return kind.model_validate(parse_json(content))
        except ValidationError as error:
            first = error.errors()[0]
            reason = " ".join([*map(str, first["loc"]), first["msg"]])
            raise StudyError(f"cannot read {self.folder / name}: {reason}") from error
        except ValueError as error:
            raise StudyError(f"cannot read {self.folder / name}: {error}") from error


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """What a .pt file of a run holds. Whatever goes wrong with that is blamed on the file."""
    try:
        yield torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive raises errors of many types.
        raise StudyError(f"{path} is damaged ({type(error).__name__})") from error


def curve_label(path: Path) -> str:
    """A run's own files all have the same names, so they go by their folder's."""
    own = path.stem in {Path(name).stem for name in (CURVE, BEST, LAST)}
    return f"{path.absolute().parent.name if own else path.stem} curve"


def find_runs(folders: Iterable[Path]) -> list[Run]:
    """Each run that is, or is anywhere in, one of the folders."""
    found: dict[Path, Run] = {}
    for folder in folders:
        paths = sorted(folder.rglob(SETTINGS))
        if not paths:
            raise StudyError(f"{folder} is not a run, nor a folder of runs: it has no {SETTINGS}")
        for path in paths:
            found.setdefault(path.parent.resolve(), Run(path.parent))
    return list(found.values())


@contextmanager
def claim(folder: Path | None, name: str, resume: bool) -> Iterator[Run]:
    """Keep other trainers out of `folder`, by default the first free runs/`name`-N."""
    existed = folder is not None and folder.exists()
    run = Run(_numbered(name) if folder is None else folder)
    _check_free(run.folder, resume)
    run.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.folder / _LOCK).acquire(blocking=False)
    except Timeout:
        raise StudyError(f"another process is training in {run.folder}") from None
    with lock:
        _check_free(run.folder, resume)  # Another run may have got there first.
        for path in _unfinished_writes(run.folder):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        is_new = not run.started
        try:
            yield run
        except BaseException as error:
            # With nothing to resume, leave the way clear for the next attempt.
            faulty = isinstance(error, StudyError) and not (run.folder / RESUME).exists()
            if is_new and (faulty or not run.started):
                for file in (SETTINGS, _LOCK):
                    (run.folder / file).unlink(missing_ok=True)
                if not existed:
                    with suppress(OSError):
                        run.folder.rmdir()
            raise


def _check_free(folder: Path, resume: bool) -> None:
    if Run(folder).started:
        if not resume:
            raise StudyError(f"{folder} holds a run already; --resume continues it")
    elif folder.exists():
        ours = {folder / _LOCK, *_unfinished_writes(folder)}
        if not folder.is_dir() or set(folder.iterdir()) - ours:
            raise StudyError(f"a run needs a new or empty folder, and {folder} is neither")


def _unfinished_writes(folder: Path) -> Iterator[Path]:
    """What a killed process leaves: a scratch folder of `atomic`, or release 0.1's scratch file."""
    yield from folder.glob("." + "[0-9a-f]" * 32 + ".tmp")
    for path in folder.glob("." + "[0-9a-z_]" * 8):
        if path.is_dir() and {file.name for file in path.iterdir()} <= _FILES:
            yield path


def _numbered(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = RUNS / f"{name}-{next(numbers)}"
        with suppress(FileExistsError):
            folder.mkdir()  # Atomic, so runs that start together get different folders.
            return folder
