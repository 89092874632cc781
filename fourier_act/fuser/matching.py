"""Finds the built-in definition that computes what a program does, however that is written.

Both are smooth between their branches, so agreeing on samples of every branch is agreeing.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fourier_act.catalogue.definition import FUNCTORS, Argument, Definition
from fourier_act.catalogue.recording import Recording
from fourier_act.contract.arguments import checked_argument
from fourier_act.fuser.formulas import ArgumentSource, BoundDefinition
from fourier_act.fuser.programs import Column, Computation
from fourier_act.fuser.samples import Outcome, Samples

_FIRST_POINTS = (-7.3, -2.2, -0.4, 0.6, 1.7, 8.9)
_FACTORS = (1.0, -1.0, 2.0, 0.5)
_MOST_CHOICES, _MOST_FULL_CHECKS = 20_000, 4


def built_in(program: Computation, samples: Samples, exact: Outcome) -> BoundDefinition | None:
    x = torch.tensor(_FIRST_POINTS, dtype=torch.float64)
    columns = {column: values[0] for column, values in samples.columns.items()}
    wanted = program.replay(x, {key: each.expand_as(x) for key, each in columns.items()})
    for definition in _definitions(len(columns)):
        options = _options(definition, program.numbers(), list(columns))
        likely = _likely(definition, options, x, columns, wanted) if options is not None else ()
        for formula in itertools.islice(likely, _MOST_FULL_CHECKS):
            agrees = samples.agree(samples.outcome(formula.evaluate), exact)
            if agrees and samples.keeps_guards(formula.evaluate, program.replay):
                return formula if _takes_every_branch(program, samples) else None
    return None


def _definitions(columns: int) -> list[Definition]:
    """Those with room for the columns, the simplest first."""
    found = [
        each
        for each in (functor.definition for functor in FUNCTORS.values())
        if each.built_in and not (each.noisy or each.centering) and len(each.learnable) >= columns
    ]
    return sorted(found, key=lambda each: (len(each.learnable), len(each.constants)))


def _options(
    definition: Definition, numbers: list[float], columns: list[Column]
) -> dict[str, list[ArgumentSource]] | None:
    """What each argument might be: more kinds of thing where there are few arguments."""
    varied = [each for n in numbers if n and math.isfinite(n) for each in (n, -n, 1 / n)]
    scaled = list(itertools.product(_FACTORS, (False, True)))
    for known, forms in ((varied, scaled), (numbers, scaled[:1]), ([], scaled[:1])):
        options = {}
        for name, argument in definition.arguments.items():
            values = dict.fromkeys(map(float, (argument.default, *known, 1, 0)))
            options[name] = [
                ArgumentSource(None, each) for each in values if _takes(argument, each)
            ]
            if name in definition.learnable:
                options[name] += [
                    ArgumentSource(column, *form) for form in forms for column in columns
                ]
        if math.prod(map(len, options.values())) <= _MOST_CHOICES:
            return options
    return None


def _takes(argument: Argument, number: float) -> bool:
    try:
        checked_argument("", number, argument)
    except ValueError:
        return False
    return True


def _likely(
    definition: Definition,
    options: dict[str, list[ArgumentSource]],
    x: Tensor,
    columns: dict[Column, Tensor],
    wanted: Tensor,
) -> Iterator[BoundDefinition]:
    """The choices that are right at a few points. Each argument's options lie along an axis."""
    arguments = {
        name: torch.cat([each.value(columns, x) for each in sources]).view(
            -1, *[1] * (len(options) - axis)
        )
        for axis, (name, sources) in enumerate(options.items())
    }
    is_right = torch.isclose(definition.formula(x, **arguments), wanted, 1e-6, 1e-9).all(-1)
    for indices in is_right.nonzero().tolist():
        chosen = zip(options.items(), indices, strict=True)
        yield BoundDefinition(
            definition, {name: sources[index] for (name, sources), index in chosen}
        )


def _takes_every_branch(program: Computation, samples: Samples) -> bool:
    """A branch that no sample takes might be anything."""
    steps = program.recorded().steps
    conditions = tuple(operands[0] for operation, operands in steps if operation == "where")
    arguments = {"x": samples.x, **{str(key): each for key, each in samples.columns.items()}}
    masks = Recording(steps, conditions).replay(arguments)
    return all(mask.any() and not mask.all() for mask in masks)
