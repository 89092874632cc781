"""From the options of `fourier-act train`, and a resumed run's own, to the run's settings."""

import argparse
from pathlib import Path
from typing import Any

import torch

from fourier_act import __version__
from fourier_act.backends import backend_for
from fourier_act.config import get_activation, load_config
from fourier_act.config.selection import select
from fourier_act.curves.published import DEFAULT, PUBLISHED
from fourier_act.modules.fourier import FourierActivation
from fourier_act.modules.lookup import GATES
from fourier_act.study.data import Splits, split
from fourier_act.study.errors import StudyError
from fourier_act.study.processes import Processes
from fourier_act.study.recipes import PRESETS, Recipe
from fourier_act.study.runs import curve_label
from fourier_act.study.settings import ActivationChoice, Settings, single_curve
from fourier_act.study.sources import DIGITS, Source, read_source

_RECIPE_OPTIONS = (
    *("size", "patch", "epochs", "batch_size"),
    *("learning_rate", "weight_decay", "dropout", "validation"),
)
_MAX_PATCHES = 64  # along a side: the cost of attention grows with its fourth power


def resolve(
    options: argparse.Namespace, stored: Settings | None, processes: Processes
) -> tuple[Settings, Source, Splits]:
    """An option that is left out is the stored run's. One that is given must agree with it."""
    fields: dict[str, Any] = dict(stored or {"data": DIGITS, "seed": 0, "precision": "float32"})
    if stored is None and options.data is None and options.preset not in (None, DIGITS):
        raise StudyError(
            f"--preset {options.preset} needs --data FOLDER; for example, Debian's package "
            "dataset-fashion-mnist fills /usr/share/datasets/fashion-mnist"
        )
    if stored is None or any(_given(options, "activation", "config", "curve")) or options.freeze:
        fields["activation"], label = _activation(options)
        fields.setdefault("label", label)
    fields |= _given(options, "data", "preset", "seed", "precision", "label")
    if fields["data"] != DIGITS:
        fields["data"] = str(Path(fields["data"]).resolve())

    source = read_source(fields["data"])
    preset = PRESETS[fields.setdefault("preset", source.preset)]
    recipe = _fitted(preset, source, options) if stored is None else stored.recipe
    recipe = recipe.model_copy(update=_given(options, *_RECIPE_OPTIONS))
    recipe = recipe.with_channels(1) if options.grey else recipe
    _check_patches(recipe)
    splits = split(source, recipe.validation)
    if not processes.size <= recipe.batch_size <= len(splits.train):
        raise StudyError(
            f"--batch-size must be from {processes.size} (an image for each process) to "
            f"{len(splits.train)} (all that there are to train on), got {recipe.batch_size}"
        )
    fields |= {"recipe": recipe, "data_digest": splits.train.digest() + splits.validation.digest()}
    fields.setdefault("machine", machine(processes))
    settings = Settings(**fields)
    if stored is not None and (differences := stored.differences(settings, ignore={"data"})):
        raise StudyError(f"the run and this command disagree: {'; '.join(differences)}")
    return settings, source, splits


def machine(processes: Processes) -> dict[str, str | int]:
    """What decides how a run's arithmetic rounds."""
    device = processes.device
    is_gpu = device.type == "cuda"
    return {
        "device": torch.cuda.get_device_name(device) if is_gpu else device.type,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "backend": backend_for(device),
        "processes": processes.size,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "fourier-act": __version__,
    }


def _given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _fitted(recipe: Recipe, source: Source, options: argparse.Namespace) -> Recipe:
    """The preset for these images: colour is kept, at most a tenth are held out, a batch fits."""
    if recipe.channels == 1 and not options.grey and source.train.has_colour():
        recipe = recipe.with_channels(3)
    count = len(source.train)
    usual = min(recipe.validation, max(1, count // 10)) if source.validation is None else 0
    held_out = options.validation or usual
    batch_size = min(recipe.batch_size, count - held_out)
    return recipe.model_copy(update={"validation": held_out, "batch_size": batch_size})


def _check_patches(recipe: Recipe) -> None:
    if recipe.size % recipe.patch or recipe.size > _MAX_PATCHES * recipe.patch:
        raise StudyError(
            f"--image-size must be a multiple of --patch-size, from 1 to {_MAX_PATCHES} times it; "
            f"got {recipe.size} and {recipe.patch}"
        )


def _activation(options: argparse.Namespace) -> tuple[ActivationChoice, str]:
    """The choice, and a name for it."""
    keys: dict[str, Any] = {}
    try:
        if options.curve is not None:
            name, module = "fourier", _transferred(options.curve)
            label = curve_label(Path(options.curve))
        else:
            named = "fourier" if options.activation is None else options.activation
            config = named if options.config is None else load_config(options.config)
            name, keys, _ = select(config, {})
            module = get_activation(GATES.get(name, name), 1, **keys)
            label = " ".join([name, *(f"{key}={value}" for key, value in keys.items())])
    except ValueError as error:
        raise StudyError(str(error)) from error
    learns = bool(list(module.parameters()))
    if options.freeze and not module.state_dict():
        raise StudyError(f"--freeze does not apply: {name} has no parameters")
    start = single_curve(module)
    frozen = options.freeze or (name == "fourier" and not learns)
    choice = ActivationChoice(name=name, keys=keys, start=start, frozen=frozen)
    return choice, f"frozen {label}" if options.freeze else label


def _transferred(curve: str) -> torch.nn.Module:
    if (name := DEFAULT if curve == "imagenet" else curve) in PUBLISHED:
        return FourierActivation.pretrained(name, trainable=True)
    activation = FourierActivation.load(curve, dtype=torch.float32)
    if activation.channels is not None:
        raise StudyError(f"--curve must be one shared curve, and {curve} has one for each channel")
    if single_curve(activation) is None:
        raise StudyError(f"--curve must have a fixed base, and that of {curve} has parameters")
    return activation
