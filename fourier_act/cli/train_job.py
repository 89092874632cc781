"""What `fourier-act train` does, and what it prints."""

import argparse
import io
import os
import shlex
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import torch
from tqdm import tqdm

from fourier_act.cli.common import print_table
from fourier_act.cli.train_settings import machine, resolve
from fourier_act.curves.curve import Curve
from fourier_act.modules.parameters import activation_parameters
from fourier_act.plotting.figure import draw
from fourier_act.plotting.learned import find_learned
from fourier_act.plotting.preactivations import record
from fourier_act.study import plots, runs
from fourier_act.study.colours import colour
from fourier_act.study.data import Loader, Splits
from fourier_act.study.errors import StudyError
from fourier_act.study.model import vision_transformer
from fourier_act.study.processes import Processes, join_processes
from fourier_act.study.runs import Checkpoint, Result, Run, Score
from fourier_act.study.settings import Settings
from fourier_act.study.sources import DIGITS, Source
from fourier_act.study.training import Trainer

_IMAGES_DRAWN = 32


def train(options: argparse.Namespace) -> None:
    """Only the first process prints or touches the run's folder."""
    with ExitStack() as stack:
        processes = stack.enter_context(join_processes(options.device))
        if not processes.is_first:
            stack.enter_context(redirect_stdout(io.StringIO()))
        name = Path(options.data or DIGITS).resolve().name
        claim = runs.claim(_folder(options, processes), name, options.resume is not None)
        run = processes.from_first(lambda: stack.enter_context(claim))
        stored = processes.from_first(lambda: run.settings() if run.started else None)
        began_on_cpu = stored is not None and stored.machine.get("device") == "cpu"
        if began_on_cpu and options.device is None and processes.size == 1:
            processes = Processes(torch.device("cpu"))  # so that it ends with the same bits
        try:
            _train(run, stored, options, processes)
        except KeyboardInterrupt:
            if processes.is_first and run.started:
                command = f"fourier-act train --resume {shlex.quote(str(run.folder))}"
                device = options.device or processes.device.type
                print(f"To go on: {command} --device {device}", file=sys.stderr)
            raise


def _folder(options: argparse.Namespace, processes: Processes) -> Path | None:
    out: Path | None = options.out
    if options.resume is True and out is None:
        raise StudyError("--resume needs a run's folder, after it or as --out")
    if not isinstance(options.resume, Path):
        return out
    if out is not None and out.resolve() != options.resume.resolve():
        raise StudyError(f"a run resumes in its own folder, so --out must be {options.resume}")
    processes.from_first(Run(options.resume).settings)  # A mistyped name must not start a run.
    return options.resume


def _train(
    run: Run, stored: Settings | None, options: argparse.Namespace, processes: Processes
) -> None:
    settings, source, splits = resolve(options, stored, processes)
    result = processes.from_first(run.result)
    if result is not None:
        print(f"{run.folder} has finished already")
    else:
        if stored is None:
            processes.from_first(lambda: run.write(runs.SETTINGS, settings))
        workers = options.workers
        if workers is None:
            in_memory = splits.train.in_memory and settings.recipe.augmentation != "resized-crop"
            workers = 0 if in_memory else min(8, (os.cpu_count() or 1) // 2)
        model = vision_transformer(
            settings.recipe, source.classes, settings.activation, settings.seed
        )
        loader = Loader(settings.recipe, processes, workers, source.classes)
        trainer = Trainer(model, settings, loader)
        _print_start(trainer, source, splits)
        checkpoint = _fit(trainer, run, splits)
        processes.from_first(lambda: _draw(trainer, run, splits))
        result = trainer.test(splits, checkpoint)
        # Last, because it marks the run as finished.
        processes.from_first(lambda: run.write(runs.RESULT, result))
    if processes.is_first:
        _print_end(run, result)


def _fit(trainer: Trainer, run: Run, splits: Splits) -> Checkpoint:
    processes, recipe = trainer.processes, trainer.recipe
    checkpoint = processes.from_first(run.checkpoint)
    done = 0 if checkpoint is None else len(checkpoint.history)
    if checkpoint is not None and processes.is_first:
        run.publish(checkpoint)  # It may have been killed between two files.
        print(f"Resuming {run.folder} after epoch {done}", flush=True)
        if machine(processes) != trainer.settings.machine:
            print(f"It began on {trainer.settings.machine}; rounding may differ here", flush=True)
    steps = len(splits.train) // recipe.batch_size
    with tqdm(
        desc=f"Epoch {done}/{recipe.epochs}",
        total=recipe.epochs * steps,
        initial=done * steps,
        unit="step",
        mininterval=0.5 if sys.stderr.isatty() else 10,
        disable=not processes.is_first,
    ) as progress:
        for latest in trainer.fit(splits.train, splits.validation, checkpoint, progress.update):
            if processes.is_first:
                run.save(latest)
            checkpoint, epoch = latest, latest.history[-1]
            progress.set_description(f"Epoch {epoch.epoch}/{recipe.epochs}", refresh=False)
            scores = f"loss {epoch.train.loss:.3f}, validation {epoch.validation.accuracy:.1%}"
            progress.set_postfix_str(scores, refresh=False)
    assert checkpoint is not None
    return checkpoint


def _draw(trainer: Trainer, run: Run, splits: Splits) -> None:
    """The last epoch's activations, with the inputs that validation images give them."""
    if found := find_learned(trainer.model):
        images, _ = next(iter(trainer.loader.evaluation(splits.validation)))
        samples = record(trainer.model, images[:_IMAGES_DRAWN], found)
        figure = draw(list(found), samples, colour(trainer.settings.label))
        plots.save(figure, run.folder / runs.PICTURE)


def _print_start(trainer: Trainer, source: Source, splits: Splits) -> None:
    settings, processes = trainer.settings, trainer.processes
    train, validation, test = map(len, splits)
    counts = f"{train} images to train on, {validation} to validate, {test} held out"
    print(f"Data: {source.name}, {counts}")
    for folder in source.unused:
        print(f"Left out {folder}: only the classes in train, val and test are read")
    if source.validation is not None and settings.recipe.validation:
        print("Left out the validation folder: this run holds out training images instead")
    total = sum(parameter.numel() for parameter in trainer.model.parameters())
    own = sum(each.numel() for each in activation_parameters(trainer.model) if each.requires_grad)
    where = "one shared activation" if settings.activation.is_shared else "its activations"
    print(f"Model: a ViT of {total:,} parameters, {own:,} of them in {where}")
    print(f"Activation: {settings.label}")
    several = f", {processes.size} processes" if processes.size > 1 else ""
    backend = machine(processes)["backend"]
    print(f"Backend: {backend}, on {processes.device}, {settings.precision}{several}", flush=True)


def _print_end(run: Run, result: Result) -> None:
    if curves := run.curves():
        _print_coefficients({"before": curves[0], "after": curves[-1]})
    best = f"at epoch {result.best_epoch}, the best on validation"
    print(f"Held-out accuracy: {_accuracy(result.best)} {best}")
    print(f"At the last epoch: {_accuracy(result.last)}")
    learned = [run.folder / name for name in (runs.CURVE, runs.ACTIVATIONS, runs.PICTURE)]
    saved = [*filter(Path.exists, learned)] or [run.folder / runs.BEST, run.folder / runs.LAST]
    print(f"Saved {' and '.join(map(str, saved))}")


def _accuracy(score: Score) -> str:
    return f"{score.accuracy:.2%} ({round(score.accuracy * score.images)} of {score.images})"


def _print_coefficients(curves: dict[str, Curve]) -> None:
    rows = [["Coefficients", *(f"{name:>7}" for name in curves["before"].names)]]
    for label, curve in curves.items():
        rows.append([f"  {label}", *(f"{value:7.4f}" for value in curve.coefficients)])
    print_table(rows)
