"""Where the data is, and where the results go."""

import argparse
from pathlib import Path

from bench import machine
from bench.finetune import tasks

RESULTS = Path(__file__).parents[1] / "results"


def parse_options(program: str, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("--out", type=Path, help="default: this machine's in bench/results")
    data = {
        "--fashion-mnist": (tasks.FASHION_MNIST, "dataset-fashion-mnist", "train-images*"),
        "--wordnet": (tasks.WORDNET, "wordnet-base", "data.noun"),
    }
    for option, (folder, _, _) in data.items():
        parser.add_argument(option, type=Path, default=folder, help="default: %(default)s")
    options = parser.parse_args()
    for option, (_, package, file) in data.items():
        folder = getattr(options, option[2:].replace("-", "_"))
        if not any(folder.glob(file)):
            parser.error(f"{folder} has no {file}: install Debian's {package}, or give {option}")
    if machine.GPU:
        parser.error("this comparison runs on the CPU: set CUDA_VISIBLE_DEVICES to nothing")
    options.out = options.out or RESULTS / machine.folder_name()
    return options
