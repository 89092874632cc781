"""A search for slow corners on CPU: seeded mixes of every condition, on untuned shapes."""

import copy
import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fourier_act as fa
from bench import machine, plain
from bench.case import Case, Contender, normal, ours
from bench.measure import Record, Settings, measure
from bench.results import Outcome, Report, Table, Target, digits, milliseconds
from bench.suites import catalogue
from bench.suites.gated import Gate
from fourier_act.backends import cpu

pytestmark = pytest.mark.skipif(machine.GPU, reason="the sweep is for the CPU: pass --cpu")

SECONDS, CASES_EACH, WORST = 0.015, 6, 20
LEAST = 0.67
OURS, PEER = catalogue.OURS, catalogue.PEER
ACTIVATIONS = ["fourier", *(name for name in catalogue.NAMES if name != "maxout")]
# Their matrix products are PyTorch's, and take most of their time.
BLOCKS = ["maxout", "feed_forward", "swiglu", "geglu", "reglu"]
GATES = {"swiglu": nn.SiLU, "geglu": nn.GELU, "reglu": nn.ReLU}
# (batch, height, width, channels). The largest is ten times the other suites' 8x197x768.
SHAPES = {
    "token": (1, 1, 1, 1013),
    "small": (3, 7, 9, 333),
    "medium": (5, 23, 19, 517),
    "large": (21, 29, 31, 641),
}


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


# Each gives the same values in another layout, and the axis of the channels.
LAYOUTS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "dense": (lambda x: x, -1),
    "nchw": (lambda x: _channels_first(x).contiguous(), 1),
    "channels_last": (_channels_first, 1),
    "transposed": (lambda x: x.mT.contiguous().mT, -1),
    "sliced": (lambda x: F.pad(x, (3, 4))[..., 3:-4], -1),
}


class Corner(NamedTuple):
    subject: str
    interface: str
    mode: str  # "expanded" is training under the gradient of a sum
    dtype: str
    size: str
    layout: str
    threads: int
    instruction_set: str

    def __str__(self) -> str:
        return "-".join(map(str, self))


def _shuffled(generator: random.Random, *choices: Any) -> Iterator[Any]:
    """Each choice as often as the others, in an order of its own."""
    rounds = (generator.sample(choices, len(choices)) for _ in itertools.count())
    return itertools.chain.from_iterable(rounds)


def corners() -> list[Corner]:
    draw = partial(_shuffled, random.Random(0))
    conditions = zip(
        draw("training", "inference", "expanded"),
        draw("float16", "bfloat16", "float32", "float64"),
        draw(*["token", "small", "medium"] * 4, "large"),
        draw(*LAYOUTS),
        draw(1, 2),
        draw(*cpu.instruction_sets()[1:] or cpu.instruction_sets()),
        strict=False,
    )
    found = []
    for subject in (*ACTIVATIONS, "gated", *BLOCKS):
        interfaces = ["module", "function"] if subject in ACTIVATIONS else ["module"]
        if subject in ("feed_forward", "swiglu"):
            interfaces.append("patched")
        for interface in ("compiled", *itertools.islice(draw(*interfaces), CASES_EACH - 1)):
            corner = Corner(subject, interface, *next(conditions))
            if subject in BLOCKS:
                # Without hardware for them, 16-bit matrix products would hide all else.
                dtype = corner.dtype.replace("bfloat16", "float32").replace("16", "64")
                corner = corner._replace(dtype=dtype, layout="dense")
            if subject == "abs_relu" and corner.size == "token":
                corner = corner._replace(layout="dense")  # Rows of one element would give all 0.
            if subject == "hardsigmoid" and corner.dtype == "float64":
                corner = corner._replace(dtype="float32")  # PyTorch's slope has no more digits.
            found.append(corner)
    return list(dict.fromkeys(found))


def _activation(corner: Corner, channels: int, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    name, axis = corner.subject, LAYOUTS[corner.layout][1]
    module = catalogue.as_trained(name, channels, dtype)
    twin = plain.twin(name, module, dtype)
    if getattr(module, "channels", None) and axis == 1:
        module.axis = axis
        if name == "prelu":
            twin = plain.Formula(F.prelu, module, dtype)
        else:
            for parameter in twin.parameters():
                parameter.data = parameter.data.view(-1, 1, 1)
    module.train(corner.mode != "inference"), twin.train(module.training)
    if corner.interface == "function":
        options = {"axis": axis} if getattr(module, "channels", None) else {}
        function = partial(getattr(fa.functional, name), **options)
        module = plain.Formula(function, module).train(module.training)
        if name == "eelu":  # The check turns its noise off, through the mode.
            module.function = lambda x, **tensors: function(x, training=module.training, **tensors)
    return module, twin


def _block(corner: Corner, width: int, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    hidden, linear = 149, partial(nn.Linear, dtype=dtype)
    if corner.subject == "feed_forward":
        twin = plain.Block(linear(width, hidden), nn.GELU(), linear(hidden, width), 0.0)
        block = fa.FeedForward(width, hidden, "gelu", dtype=dtype)
    else:
        gate, up = linear(width, hidden), linear(width, hidden)
        twin = plain.Gated(gate, up, GATES[corner.subject](), linear(hidden, width), 0.0)
        block = fa.make_gated_ffn(corner.subject, width, hidden, True, dtype=dtype)
    block.load_state_dict(twin.state_dict())
    if corner.interface == "patched":
        block = nn.Sequential(copy.deepcopy(twin))
        fa.patch(block)
    return block, twin


def build(corner: Corner) -> Case:
    dtype, shape = getattr(torch, corner.dtype), SHAPES[corner.size]
    if corner.subject == "gated":
        module, twin = Gate(fa.functional.gated), Gate(lambda gate, up: F.silu(gate) * up)
    elif corner.subject in (*ACTIVATIONS, "maxout"):
        module, twin = _activation(corner, shape[-1], dtype)
    else:
        module, twin = _block(corner, shape[-1], dtype)
    through_compile = corner.interface == "compiled" and corner.subject != "identity"
    contenders = ours(OURS, module, "same", compiled=through_compile)
    contenders.append(Contender(PEER, twin, "same", compiled=through_compile))
    arranged = LAYOUTS[corner.layout][0]
    inputs = [arranged(normal(shape, dtype)) for _ in range(1 + (corner.subject == "gated"))]
    upstream = torch.randn_like(inputs[0])
    if corner.mode == "expanded":
        upstream = upstream.new_full((), 2**-6).expand_as(upstream)
    leaves = tuple(each.detach().requires_grad_(corner.mode != "inference") for each in inputs)
    return Case(
        contenders, leaves, upstream, dtype, upstream.numel(), random=corner.subject == "eelu"
    )


@pytest.mark.parametrize("corner", corners(), ids=str)
def bench_corner(record: Record, settings: Settings, corner: Corner) -> None:
    if corner.interface == "compiled" and not settings.compile:
        pytest.skip("both contenders are compiled")
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, corner.threads))
    try:
        with (
            cpu.use_instruction_set(corner.instruction_set),
            torch.set_grad_enabled(corner.mode != "inference"),
        ):
            record(measure(partial(build, corner), SECONDS, settings))
    finally:
        torch.set_num_threads(threads)


def _speed_up(outcome: Outcome) -> float:
    return outcome[PEER].time() / outcome[OURS].time()


def _summary(outcomes: list[Outcome]) -> Table:
    rows = []
    for field in Corner._fields[1:]:
        groups: dict[str, list[float]] = {}
        for outcome in outcomes:
            condition = str(getattr(outcome.parameters["corner"], field))
            groups.setdefault(condition, []).append(_speed_up(outcome))
        for condition, found in sorted(groups.items()):
            figures = map(digits, (statistics.geometric_mean(found), min(found)))
            rows.append((field.replace("_", " "), condition, str(len(found)), *figures))
    return Table("By condition", ("Condition", "Value", "Cases", "Geometric mean", "Worst"), rows)


def _ranking(title: str, outcomes: list[Outcome]) -> Table:
    rows = []
    for outcome in sorted(outcomes, key=_speed_up)[:WORST]:
        times = (milliseconds(outcome[name].time()) for name in (OURS, PEER))
        rows.append((outcome.name, *times, digits(_speed_up(outcome))))
    return Table(title, ("Case", "Ours, ms", "Peer, ms", "Speed-up"), rows)


def report(outcomes: list[Outcome]) -> Report:
    sizes = ", ".join(f"{name} is {machine.label(shape)}" for name, shape in SHAPES.items())
    speed_ups = [_speed_up(outcome) for outcome in outcomes]
    slow = sum(each < LEAST for each in speed_ups)
    tokens = [each for each in outcomes if each.parameters["corner"].size == "token"]
    return Report(
        "The sweep for slow corners",
        f"Speed-up over PyTorch, compiled where ours is, in {len(outcomes)} cases, "
        f"each named by its {', '.join(Corner._fields).replace('_', ' ')}. "
        f"Of the sizes, {sizes}",
        [
            _summary(outcomes),
            _ranking("The worst cases, one token apart", [o for o in outcomes if o not in tokens]),
            _ranking("The worst cases of one token, where Python is the cost", tokens),
        ],
        [
            Target("The sweep", "smallest speed-up", min(speed_ups), at_least=LEAST),
            Target("The sweep", f"cases under {LEAST}x", slow, at_most=0, unit=""),
        ],
    )
