"""The two transfer tasks: a pretrained encoder, and labelled examples that are new to it."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from fourier_act.study.idx import read_idx

TRAIN, VALIDATION, TEST = 2048, 512, 2000  # examples
VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Where Debian's dataset-fashion-mnist and wordnet-base put them.
FASHION_MNIST, WORDNET = Path("/usr/share/datasets/fashion-mnist"), Path("/usr/share/wordnet")
PIXELS = 80
TOKENS = 10  # with the two markers. Texts of one length need no padding.


class Split(NamedTuple):
    inputs: Tensor
    labels: Tensor


class Data(NamedTuple):
    train: Split
    validation: Split
    test: Split


@dataclass(frozen=True)
class Task:
    name: str
    encoder: nn.Module  # from inputs to one vector each
    data: Data
    epochs: int
    projections: str  # a regular expression for the paths of the blocks' linear layers

    @property
    def classes(self) -> int:
        return 1 + max(int(split.labels.max()) for split in self.data)


class MeanOfTokens(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        states: Tensor = self.model(tokens).last_hidden_state
        return states.mean(1)


def _cut(examples: Split, *sizes: int) -> list[Split]:
    parts = (column[: sum(sizes)].split(sizes) for column in examples)
    return [Split(*columns) for columns in zip(*parts, strict=True)]


def _garments(folder: Path, part: str, *sizes: int) -> list[Split]:
    found = read_idx(folder, part)
    pixels, labels = (torch.tensor(each[: sum(sizes)]) for each in (found.items, found.labels))
    grey = F.interpolate(pixels[:, None] / 127.5 - 1, size=PIXELS, mode="bilinear")
    return _cut(Split(grey.expand(-1, 3, -1, -1), labels), *sizes)


def images(folder: Path = FASHION_MNIST) -> Task:
    """Which of ten kinds of garment a photograph shows."""
    data = Data(*_garments(folder, "train", TRAIN, VALIDATION), *_garments(folder, "t10k", TEST))
    encoder = timm.create_model(f"hf-hub:{VIT}", pretrained=True, img_size=PIXELS, num_classes=0)
    return Task("images", encoder, data, 3, r".*\.(attn\.(qkv|proj)|mlp\.fc[12])")


def definitions(folder: Path) -> dict[str, int]:
    """WordNet's definitions of nouns and verbs, each with its lexicographer file's number."""
    found = {}
    for name in ("data.noun", "data.verb"):
        for line in (folder / name).read_text().splitlines():
            if not line.startswith(" "):  # as the licence's lines do
                fields, gloss = line.split(" | ", 1)
                found[gloss.split(";")[0].strip().lower()] = int(fields.split()[1])
    return found


def text(folder: Path = WORDNET) -> Task:
    """Which of WordNet's 41 fields, such as animals or verbs of motion, a definition is from."""
    fields = definitions(folder)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MINILM)
    encoded = zip(tokenizer(list(fields)).input_ids, fields.values(), strict=True)
    examples = [(tokens, field) for tokens, field in encoded if len(tokens) == TOKENS]
    random.Random(0).shuffle(examples)
    inputs, numbers = (torch.tensor(column) for column in zip(*examples, strict=True))
    labels = numbers.unique(return_inverse=True)[1]
    data = Data(*_cut(Split(inputs, labels), TRAIN, VALIDATION, TEST))
    model = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)
    return Task("text", MeanOfTokens(model), data, 2, r".*\.(query|key|value|dense)")
