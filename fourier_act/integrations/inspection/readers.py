"""The layers next to an activation: the one that feeds it, and those that keep its output."""

import operator
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from fourier_act.integrations.inspection.projections import is_dense
from fourier_act.integrations.inspection.roles import (
    Graphs,
    calls_around,
    operation_of,
    projection_in,
    source_of,
)
from fourier_act.integrations.inspection.sites import Site
from fourier_act.integrations.inspection.tracing import Path, call_of, layer_of

# Each operator of a method that rebuilds is a little slower, so that must not be the whole model.
_MOST_LEVELS = 3
# The Linear whose columns an activation gets, and the number of parts that they are cut into.
Columns = tuple[Path, int]


class RebuildingPlace(NamedTuple):
    """The smallest method that calls an activation and something that keeps its output."""

    module: nn.Module
    method: str
    path: Path  # of the activation, from the module
    name: str  # of that layer or operator


class Neighbours(NamedTuple):
    reader: RebuildingPlace | None
    sources: dict[str, Columns]  # for each of its owner's methods


def neighbours_of(site: Site, graphs: Graphs) -> Neighbours:
    near = set(islice(reversed(site.modules), _MOST_LEVELS))
    readers, sources = list[RebuildingPlace](), {}
    for module, method, nodes in calls_around(site, graphs):
        if module not in near or (readers and module is not readers[0].module):
            break
        if names := [_name(each) for node in nodes for each in _keepers(node)]:
            readers.append(RebuildingPlace(module, method, nodes[0].meta["call"].path, names[0]))
        found = {_source(node) for node in nodes}
        if module is site.owner and len(found) == 1 and (source := found.pop()):
            sources[method] = source
    # A helper comes after the forward that calls it.
    return Neighbours(readers[-1] if readers else None, sources)


def _source(activation: fx.Node) -> Columns | None:
    node, parts = source_of(activation)
    call = call_of(node)
    return (call.path, parts) if call and is_dense(call.layer) else None


def _keepers(node: fx.Node) -> list[fx.Node]:
    """The calls that save its result for backward."""
    found = []
    for user in node.users:
        is_a_product = user.target in (operator.mul, torch.mul) and len(user.all_input_nodes) > 1
        if _passes_on(user):
            found += _keepers(user)
        elif is_a_product or projection_in(user) or _has_weights(user):
            found.append(user)
    return found


def _has_weights(node: fx.Node) -> bool:
    """Whether it calls a layer with parameters, such as a norm, whose gradients need its input."""
    layer = layer_of(node)
    return isinstance(layer, nn.Module) and bool(list(layer.parameters()))


def _passes_on(node: fx.Node) -> bool:
    """Whether its result is its operand, or a cast of that."""
    layer = layer_of(node)
    if node.target is F.dropout:
        return not (node.kwargs.get("p") and node.kwargs.get("training"))
    is_idle = type(layer) is nn.Identity or (type(layer) is nn.Dropout and not layer.p)
    return is_idle or node.target == "to"


def _name(node: fx.Node) -> str:
    call = call_of(node)
    return operation_of(node) if call is None else ".".join(call.path)
