"""Finds the MLP around an activation in a trace."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from fourier_act.contract.clamp import Clamp
from fourier_act.integrations.fusion.shapes import (
    ConvolutionalMlp,
    Dropout,
    GatedMlp,
    Mlp,
    PackedMlp,
    PlainMlp,
)
from fourier_act.integrations.inspection.projections import (
    is_dense,
    is_linear_convolution,
    is_renamed_linear,
)
from fourier_act.integrations.inspection.tracing import Path, call_of, chunked, layer_of

_CLAMPS = ("clamp", "clip", torch.clamp, torch.clip)
_INTERLEAVED = ((..., slice(None, None, 2)), (..., slice(1, None, 2)))


@dataclass
class Match:
    """An MLP in a trace. Nothing else reads the values inside it."""

    x: fx.Node
    nodes: list[fx.Node]  # the last is its output
    shape: type[Mlp] = PlainMlp
    fields: dict[str, Any] = field(default_factory=dict)
    idle: list[Path] = field(default_factory=list)
    drops: bool = False  # whether it drops hidden values

    def take(self, name: str, node: fx.Node) -> None:
        self.fields[name] = path_of_call(node)
        if is_renamed_linear(layer_of(node)):
            self.fields["linear_class"] = type(layer_of(node))


def path_of_call(node: fx.Node) -> Path:
    path: Path = node.meta["call"].path
    return path


def mlp_around(activation: fx.Node, taken: set[fx.Node]) -> Match | None:
    """The largest one that has none of the `taken` nodes."""
    if not _takes_one_value(activation):
        return None

    def is_inner(node: fx.Node) -> bool:
        return len(node.users) == 1 and not node.meta.get("stored") and node not in taken

    def following(node: fx.Node) -> fx.Node | None:
        """The only reader, if nothing happens between the two."""
        return node.next if is_inner(node) and node.next in node.users else None

    match = _gate(activation, is_inner, taken) or _plain_start(activation, is_inner)
    _add_dropouts(match, "dropout", following)
    last = following(match.nodes[-1])
    is_last = is_linear_convolution if match.shape is ConvolutionalMlp else is_dense
    if last is not None and _takes_one_value(last) and is_last(layer_of(last)):
        match.take("last", last)
        match.nodes.append(last)
        _add_dropouts(match, "output_dropout", following)
    elif match.shape is ConvolutionalMlp:
        return None
    return match


def _takes_one_value(node: fx.Node) -> bool:
    is_call = call_of(node) is not None and not node.kwargs
    return is_call and len(node.args) == 1 and isinstance(node.args[0], fx.Node)


def _plain_start(activation: fx.Node, is_inner: Callable[[fx.Node], bool]) -> Match:
    nodes = [activation]
    while (
        (before := nodes[0].prev) in nodes[0].args and is_inner(before) and _takes_one_value(before)
    ):
        nodes.insert(0, before)
        layer = layer_of(before)
        # The narrow convolutions of a squeeze-excite gate have nothing to gain.
        widens = is_linear_convolution(layer) and layer.out_channels > layer.in_channels
        if is_dense(layer) or widens:
            match = Match(before.all_input_nodes[0], nodes)
            match.shape = PlainMlp if is_dense(layer) else ConvolutionalMlp
            match.idle += map(path_of_call, nodes[1:-1])
            match.take("first", before)
            return match
        if type(layer) is not nn.Identity:
            break
    return Match(activation.all_input_nodes[0], [activation])


def _gate(
    activation: fx.Node, is_inner: Callable[[fx.Node], bool], taken: set[fx.Node]
) -> Match | None:
    nodes, limits = [activation], dict[str, float]()

    def passing(node: fx.Node, name: str, limit_of: Callable[[fx.Node], Any]) -> bool:
        """Takes the node into the gate, if it is that one of the limits."""
        if is_limit := is_inner(node) and type(limit := limit_of(node)) in (int, float):
            limits[name] = limit
            nodes.append(node)
        return is_limit

    if not is_inner(activation):
        return None
    (product,), (gate,) = activation.users, activation.all_input_nodes
    if passing(product, "activation_max", _upper_limit):
        (product,) = product.users
    others = [node for node in product.all_input_nodes if node not in nodes]
    if product.target is not operator.mul or len(others) != 1:
        return None
    (up,) = others
    if passing(gate, "gate_max", _upper_limit):
        (gate,) = gate.all_input_nodes
    for name, limit_of in (("up_offset", _offset), ("up_limit", _limit_on_both_sides)):
        if passing(up, name, limit_of):
            (up,) = up.all_input_nodes
    if not (is_inner(gate) and is_inner(up)) or gate.all_input_nodes != up.all_input_nodes:
        return None
    match = _halves(gate, up, sorted([*nodes, gate, up, product]), taken)
    if match is None:
        return None
    if limits:
        match.fields["clamp"] = Clamp(**limits)
    # With other work between them, running them together would change the order of calls.
    are_neighbours = all(a.next is b for a, b in zip(match.nodes, match.nodes[1:], strict=False))
    return match if are_neighbours else None


def _halves(gate: fx.Node, up: fx.Node, nodes: list[fx.Node], taken: set[fx.Node]) -> Match | None:
    """They come from a projection each, or from one tensor."""
    if all(_takes_one_value(each) and is_dense(layer_of(each)) for each in (gate, up)):
        match = Match(gate.all_input_nodes[0], nodes, GatedMlp)
        match.take("first", gate)
        match.take("up", up)
        return match
    if not (gate.target is up.target is operator.getitem):
        return None
    whole = gate.all_input_nodes[0]
    if (gate.args[1], up.args[1]) == _INTERLEAVED:
        match = Match(whole, nodes, PackedMlp, {"interleaved": True})
    elif chunked(whole) == (2, -1):
        fields = {"gate_first": gate.args[1] == 0}
        match = Match(whole.all_input_nodes[0], [whole, *nodes], PackedMlp, fields)
    else:
        return None
    before = match.x
    is_own = set(before.users) <= set(match.nodes) and before not in taken
    if is_own and _takes_one_value(before) and before.next is match.nodes[0]:
        match.x = before.all_input_nodes[0]
        match.nodes.insert(0, before)
        match.take("first", before)
    return match


def _bounds(node: fx.Node) -> tuple[Any, Any]:
    """Of a call of clamp with numbers."""
    if node.target not in _CLAMPS or node.all_input_nodes != list(node.args[:1]):
        return None, None
    given = {**dict(zip(("min", "max"), node.args[1:], strict=False)), **node.kwargs}
    return given.get("min"), given.get("max")


def _upper_limit(node: fx.Node) -> Any:
    low, high = _bounds(node)
    return high if low is None else None


def _limit_on_both_sides(node: fx.Node) -> Any:
    low, high = _bounds(node)
    return high if low is not None and high is not None and -low == high > 0 else None


def _offset(node: fx.Node) -> Any:
    numbers = [each for each in node.args if not isinstance(each, fx.Node)]
    return numbers[0] if node.target is operator.add and len(numbers) == 1 else None


def _add_dropouts(match: Match, name: str, following: Callable[[fx.Node], fx.Node | None]) -> None:
    """One dropout, and for the hidden values any nn.Identity beside it."""
    while (node := following(match.nodes[-1])) and (dropout := _dropout(node)) is not None:
        if type(layer_of(node)) is nn.Identity and name == "dropout":
            match.idle.append(path_of_call(node))
        elif name in match.fields:
            return
        else:
            match.fields[name] = dropout
            match.drops |= name == "dropout" and bool(getattr(layer_of(node), "p", dropout))
        match.nodes.append(node)


def _dropout(node: fx.Node) -> Dropout | None:
    if node.target is F.dropout and node.all_input_nodes == [node.args[0]]:
        return float(_rate_of(*node.args[1:], **node.kwargs))  # type: ignore[arg-type]
    is_dropout = type(layer_of(node)) in (nn.Dropout, nn.Identity) and _takes_one_value(node)
    return path_of_call(node) if is_dropout else None


def _rate_of(p: float = 0.5, training: bool = True, inplace: bool = False) -> float:
    """Of F.dropout with these arguments."""
    return p if training else 0.0
