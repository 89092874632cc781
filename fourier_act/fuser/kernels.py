"""The kernel for a program: a built-in one or a new one, checked before it is used."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from fourier_act.backends import choose, requested
from fourier_act.catalogue.definition import Argument, Constant, Definition, Learnable, register
from fourier_act.catalogue.primitives import Value
from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.fuser import matching
from fourier_act.fuser.errors import CannotFuse
from fourier_act.fuser.formulas import ArgumentSource, BoundDefinition
from fourier_act.fuser.programs import Column, Computation
from fourier_act.fuser.samples import Samples, filled
from fourier_act.fuser.threads import on_a_new_thread
from fourier_act.modules import custom
from fourier_act.modules.tables import spread, table_of
from fourier_act.ops.router import activate

# Up to these sizes of x a new kernel must be accurate, and finite, wherever the original is.
_ACCURATE_UP_TO, _FINITE_UP_TO = 16, 1e4
_LONGEST = 1000


class Kernel:
    """Making one compiles nothing."""

    def __init__(self, program: Computation) -> None:
        self.program, samples = program, Samples(program)
        program.recorded()  # which names an operator that it cannot take
        exact = samples.outcome(program.replay)
        formula = matching.built_in(program, samples, exact)
        if formula is None:
            formula = _generated(program)
            # PyTorch has some constants in float32 only, and a sum may cancel their product.
            if not samples.agree(samples.outcome(formula.evaluate), exact, floor=1e-6):
                raise CannotFuse(f"a kernel would not agree with its {_names(program)} everywhere")
        self.formula, definition = formula, formula.definition
        constants = tuple(formula.sources[name].factor for name in definition.constants)
        self._op = Op(definition.functor.name, (), constants)
        self._sources = [formula.sources[name] for name in definition.learnable]
        # A gradient of zeros, where the original has none, would let an optimiser decay it.
        self.has_slope = exact.slopes[0] is not None
        slopes = zip(samples.columns, exact.slopes[1:], strict=True)
        self._detached = {column for column, slope in slopes if slope is None}
        self._verdicts: dict[tuple[str, torch.device, torch.dtype], bool] = {}

    def bind(
        self,
        columns: Sequence[Tensor] | Mapping[int, Tensor],
        axis: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Op, Tensor | None]:
        """The functor and its table, for an input of this dtype."""
        dtype, table, channels = COMPUTE_DTYPE[dtype], [], 1
        for source in self._sources:
            if source.column is None:
                table.append(torch.full((1,), source.factor, dtype=dtype, device=device))
                continue
            values = columns[source.column.column]
            values = values.detach() if source.column in self._detached else values
            if values.dtype is not dtype or values.device != device:
                values = values.to(device, dtype)
            table.append(source.read(values if values.dim() == 1 else values.flatten()))
            channels = max(channels, values.numel())
        if axis is None or channels == 1:
            return self._op, table_of(table, False)
        table = [each if each.numel() == channels else spread(each, channels) for each in table]
        return self._op._replace(axis=axis), table_of(table, True)

    def check(self, dtype: torch.dtype, device: torch.device) -> None:
        """Compiles a new kernel, and compares it with the original, once for each place."""
        if self.formula.definition.built_in:
            return
        place = requested.name, device, COMPUTE_DTYPE[dtype]
        if place not in self._verdicts:
            self._verdicts[place] = on_a_new_thread(self._runs_well, *place)
        if not self._verdicts[place]:
            raise CannotFuse(
                f"it has no kernel for {dtype} that is as accurate as its {_names(self.program)}"
            )

    def _runs_well(self, backend: str, device: torch.device, dtype: torch.dtype) -> bool:
        chosen = choose(backend, self._op, torch.empty(0, dtype=dtype, device=device))
        if chosen.name == "reference" and not backend:  # There is no compiler, as a warning says.
            return False
        samples = Samples(self.program)
        samples.x = samples.x.clamp(-_FINITE_UP_TO, _FINITE_UP_TO).to(dtype).double()
        exact, own = (samples.outcome(self.program.replay, each) for each in (torch.float64, dtype))
        requested.name = backend  # on this thread alone
        if not samples.keeps_guards(partial(self._on, device), self.program.replay, dtype):
            return False
        found = samples.outcome(partial(self._on, device), dtype)
        is_far, is_undefined = samples.x.abs() > _ACCURATE_UP_TO, ~own.value.isfinite()
        forms = ([each.value, *filled(each)] for each in (found, own, exact))
        for ours, theirs, truth in zip(*forms, strict=True):
            is_right = _is_near(ours, theirs) | _is_near(ours, truth) | (is_far & ours.isfinite())
            if not (is_right | is_undefined | ~_is_near(theirs, truth)).all():
                return False
        return True

    def _on(self, device: torch.device, x: Tensor, columns: Mapping[Column, Tensor]) -> Tensor:
        """Each sample is a channel, and so has its own gradients."""
        listed = {key.column: values for key, values in columns.items()}
        op, table = self.bind(listed, -1, x.dtype, device)
        return activate(op, x.to(device).flatten(), table).view_as(x).cpu()


def _is_near(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() - b).abs() <= 1e-4 * (1 + b.abs())


def _names(program: Computation) -> str:
    return ", ".join(dict.fromkeys(step.name for step in program.needed().values()))


def _written_out(program: Computation) -> int:
    """Its length as one expression, which doubles with each step that uses a result twice."""
    lengths: dict[object, int] = {}
    for index, (_, operands) in enumerate(program.recorded().steps):
        lengths[str(index)] = 1 + sum(lengths.get(each, 1) for each in operands)
    return max(lengths.values(), default=1)


def _generated(program: Computation) -> BoundDefinition:
    """Its numbers become constants, so that another value needs no new kernel."""
    columns = {f"p{j}": column for j, column in enumerate(program.columns())}
    if len(columns) > custom.MAX_LEARNABLE:
        raise CannotFuse(
            f"it combines its input with {len(columns)} tensors, and a kernel takes "
            f"{custom.MAX_LEARNABLE}"
        )
    if _written_out(program) > _LONGEST:
        raise CannotFuse("its formula is too long to differentiate symbolically")
    numbers = [each for each in program.numbers() if each not in (0, 1, 2) and math.isfinite(each)]
    constants = {f"c{j}": each for j, each in enumerate(numbers[: custom.MAX_CONSTANTS])}

    def traced(x: Value, **given: Value) -> Value:
        return program.translate(
            x,
            {column: given[name] for name, column in columns.items()},
            {number: given[name] for name, number in constants.items()},
        )

    arguments: dict[str, float | Argument] = dict.fromkeys(columns, Learnable(1.0))
    arguments.update(dict.fromkeys(constants, Constant(1.0)))
    try:
        definition = register(custom.fixed(Definition(traced, arguments)))
    except (AttributeError, TypeError) as error:
        raise CannotFuse(f"no kernel computes its {_names(program)}: {error}") from error
    sources = {name: ArgumentSource(column) for name, column in columns.items()}
    sources.update(
        {name: ArgumentSource(None, float(number)) for name, number in constants.items()}
    )
    return BoundDefinition(definition, sources)


@lru_cache(1024)
def _kernel_or_reason(program: Computation) -> Kernel | str:
    try:
        return on_a_new_thread(Kernel, program)
    except CannotFuse as refusal:
        return refusal.reason


def kernel_for(program: Computation) -> Kernel:
    found = _kernel_or_reason(program)
    if isinstance(found, str):
        raise CannotFuse(found)
    return found
