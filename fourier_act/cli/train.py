"""`fourier-act train`: its options. The work is in train_job, whose imports take seconds."""

import argparse
from pathlib import Path

import torch

from fourier_act.cli.common import CommandError, Commands, between, require_train_extra
from fourier_act.curves.published import DEFAULT, PUBLISHED
from fourier_act.integrations.versions import require
from fourier_act.study.recipes import PRESETS


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "train",
        help="train a ViT with any activation; by default, the Fourier activation on digits",
        description="Train a vision transformer. With no options: a small one with one shared "
        "Fourier activation, on handwritten digits, in under a minute.",
    )
    add = parser.add_argument_group("data and model").add_argument
    add(
        "--data",
        type=_text,
        metavar="FOLDER",
        help="IDX files, or images as CLASS/IMAGE, or as train/CLASS/IMAGE and val/CLASS/IMAGE "
        "(default: digits)",
    )
    add(
        "--preset",
        choices=PRESETS,
        help="the model and recipe (default: vit-100k for IDX files, vit-3m for images)",
    )
    add(
        "--image-size",
        dest="size",
        type=between(int, 1, 1024),
        metavar="N",
        help="the height and width that images are resized to (default: the preset's)",
    )
    add(
        "--patch-size",
        dest="patch",
        type=between(int, 1, 1024),
        metavar="N",
        help="the side of a patch, which must divide the image size (default: the preset's)",
    )
    add("--grey", action="store_true", help="turn colour images to grey")

    group = parser.add_argument_group("activation")
    add = group.add_mutually_exclusive_group().add_argument
    add("--activation", metavar="NAME", help="a name from `fourier-act list` (default: fourier)")
    add("--config", type=Path, metavar="FILE", help="a YAML or JSON file with ffn_activation")
    add(
        "--curve",
        metavar="FILE",
        help="start from this Fourier curve or checkpoint, or from a published curve: "
        f"{', '.join(PUBLISHED)}, or imagenet, which is {DEFAULT}",
    )
    add = group.add_argument
    add("--freeze", action="store_true", help="do not train the activation's parameters")
    add("--label", type=_text, metavar="TEXT", help="the activation's name in tables and pictures")

    add = parser.add_argument_group("recipe (by default, the preset's)").add_argument
    count = between(int, 1, 1_000_000)
    add("--epochs", type=count, metavar="N", help="passes over the training images")
    add("--batch-size", type=count, metavar="N", help="images a step, over all processes")
    add("--learning-rate", type=between(float, 0, 10), metavar="X", help="AdamW's, at its peak")
    add("--weight-decay", type=between(float, 0, 10), metavar="X", help="on every parameter")
    add("--dropout", type=between(float, 0, 0.99), metavar="X", help="the share that is dropped")
    add("--validation", type=count, metavar="N", help="training images to hold out")
    add(
        "--seed",
        type=between(int, 0, 2**32 - 1),
        metavar="N",
        help="sets the weights, the order, the augmentation and dropout (default: 0)",
    )
    add(
        "--precision",
        choices=("float32", "bfloat16"),
        help="bfloat16 is autocast; the weights stay float32 (default: float32)",
    )

    add = parser.add_argument_group("running").add_argument
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="a new or empty folder for the run (default: the next runs/DATA-N)",
    )
    add(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="FOLDER",
        help="continue the run in FOLDER; with no FOLDER, continue or start the one in --out",
    )
    add("--device", type=_device, help="such as cpu or cuda:1 (default: the GPU, if there is one)")
    add(
        "--workers",
        type=between(int, 0, 1024),
        metavar="N",
        help="helper processes that decode images (default: none for data in memory, else up to 8)",
    )
    return parser


def _text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
        # Counting GPUs, unlike using one, leaves no context on a GPU that is another process's.
        if device.type != "cuda":
            torch.zeros(1, device=device).item()
        elif (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"PyTorch finds {torch.cuda.device_count()} GPU(s)")
    except Exception as error:  # Each kind of missing device raises its own type.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise argparse.ArgumentTypeError(
            f"must be a device of this machine, such as cpu or cuda:0, got {text!r} ({reason})"
        ) from error
    return device


def run(options: argparse.Namespace) -> None:
    require_train_extra()
    try:
        require("timm", "training")
    except ImportError as error:
        raise CommandError(str(error)) from error
    from fourier_act.cli.train_job import train

    train(options)
