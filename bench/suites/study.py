"""A training step of the study's vit-100k beside timm's own model, and its wait for data."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, normal, ours
from bench.measure import Measurement, Record, Settings, measure
from bench.results import Outcome, Report, Target, detailed, time_bars
from bench.suites.model import Loss
from fourier_act.curves.curve import Curve
from fourier_act.study import settings as study
from fourier_act.study.data import Loader
from fourier_act.study.model import vision_transformer
from fourier_act.study.processes import Processes
from fourier_act.study.recipes import PRESETS
from fourier_act.study.sources import Images
from fourier_act.study.training import Trainer

SECONDS, CLASSES, RECIPE = 2.0, 10, PRESETS["vit-100k"]
STOCK, EVERY_TOKEN, OURS = "timm, GELU", "FAct, every token", "FAct, as trained"
WAITING, EPOCH = "waiting for data", "epoch"


def _choice(name: str) -> study.ActivationChoice:
    start = Curve.of(fa.FourierActivation().coefficients, 1.0) if name == "fourier" else None
    return study.ActivationChoice(name=name, start=start)


def _trained(model: nn.Module) -> dict[str, object]:
    module = Loss(model.to(machine.DEVICE), torch.float32)
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.05, fused=True)
    return {"module": module, "optimizer": optimizer}


def build(dropout: float, batch: int = RECIPE.batch_size) -> Case:
    def fused(name: str) -> nn.Module:
        recipe = RECIPE.model_copy(update={"dropout": dropout})
        return vision_transformer(recipe, CLASSES, _choice(name))

    def stock(activation: nn.Module) -> nn.Module:
        model = VisionTransformer(
            *(RECIPE.size, RECIPE.patch, RECIPE.channels, CLASSES),
            embed_dim=RECIPE.width,
            depth=RECIPE.depth,
            num_heads=RECIPE.heads,
            pos_drop_rate=dropout,
            proj_drop_rate=dropout,
        )
        model.load_state_dict(fused("gelu").state_dict())
        for block in model.blocks:
            block.mlp.act = activation
            block.mlp.drop2 = nn.Identity()  # The recipe has no dropout there.
        return model

    every_token = fused("fourier")
    every_token.__class__ = VisionTransformer
    formula = plain.twin("fourier", fa.FourierActivation(), torch.float32)
    contenders = [
        Contender(STOCK, computes="gelu", **_trained(stock(nn.GELU()))),
        Contender("timm, FAct in plain PyTorch", computes="fact", **_trained(stock(formula))),
        *ours(EVERY_TOKEN, computes="fact", **_trained(every_token)),
        *ours("GELU, as trained", computes="gelu", **_trained(fused("gelu"))),
        *ours(OURS, computes="fact", **_trained(fused("fourier"))),
    ]
    images = normal((batch, RECIPE.channels, RECIPE.size, RECIPE.size), torch.float32)
    labels = torch.randint(CLASSES, (batch,), device=machine.DEVICE)
    hidden = batch * ((RECIPE.size // RECIPE.patch) ** 2 + 1) * 4 * RECIPE.width
    one = images.new_ones(())
    return Case(contenders, (images, labels), one, torch.float32, hidden, random=dropout > 0)


def epochs(steps: int, batch: int = RECIPE.batch_size) -> list[Measurement]:
    """The trainer's own clock. The images are random, which changes no time."""
    recipe = RECIPE.model_copy(update={"epochs": 4, "batch_size": batch})
    settings = study.Settings.model_construct(recipe=recipe, seed=0, precision="float32")
    generator, count = np.random.default_rng(0), steps * batch
    pixels = generator.integers(256, size=(count, recipe.size, recipe.size), dtype=np.uint8)
    images = Images(pixels, generator.integers(CLASSES, size=count))
    model = vision_transformer(recipe, CLASSES, _choice("fourier"))
    trainer = Trainer(model, settings, Loader(recipe, Processes(machine.DEVICE)))
    *_, checkpoint = trainer.fit(images, images[range(batch)])
    warm = checkpoint.history[1:]
    return [
        Measurement(WAITING, {"both": [epoch.data_seconds for epoch in warm]}),
        Measurement(EPOCH, {"both": [epoch.seconds for epoch in warm]}),
    ]


@pytest.mark.parametrize("dropout", [0.1, 0.0], ids=["dropout", "no_drop"])
def bench_step(record: Record, settings: Settings, dropout: float) -> None:
    record(measure(partial(build, dropout), SECONDS, settings))


def bench_data(record: Record, settings: Settings) -> None:
    record(epochs(math.ceil(50 * settings.effort)))


def report(outcomes: list[Outcome]) -> Report:
    found = Report(
        "A training step of vit-100k",
        f"Batch {RECIPE.batch_size}, float32, with the AdamW update. "
        "As trained, the last block computes only the class token",
    )
    for outcome in outcomes:
        if share := outcome.ratio(WAITING, EPOCH):
            found.targets.append(Target("an epoch", WAITING, 100 * share, at_most=10, unit="%"))
            continue
        case = f"dropout {outcome.parameters['dropout']:g}"
        found.tables.append(detailed(case, outcome, STOCK))
        found.panels[f"Step time, {case}"] = time_bars(outcome.entries, outcome[STOCK])
        if outcome.parameters["dropout"]:
            for name in (EVERY_TOKEN, OURS):
                speed = outcome.ratio(STOCK, name)
                found.targets.append(Target(case, f"{name}: speed over {STOCK}", speed, 1.25))
    return found
