"""Finds an activation that code writes out, as in F.relu(x).square(), and makes it one call."""

import operator
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx

from fourier_act.integrations.inspection.traits import Formula, WrittenOut, formula_of

_NAMES = ("add", "sub", "mul", "truediv", "div", "pow", "neg", "square")
_ARITHMETIC = {
    *_NAMES,
    *(getattr(each, name, name) for each in (operator, torch) for name in _NAMES),
}
FORMULA = "_formula"  # ends the name of such a call
_LONGEST = 12  # operators in a formula


def join_formulas(graph: fx.Graph) -> None:
    """Only those of the catalogue: in `2 * F.relu(x) + x` the activation is the ReLU."""
    for anchor in [node for node in graph.nodes if _is_a_function_call(node)]:
        if not anchor.users:  # or it has become part of a formula
            continue
        starts = _nearby(anchor, lambda node: node.all_input_nodes)[1:]
        ends = _nearby(anchor, lambda node: node.users)
        spans = [(nodes, start) for start in starts for end in ends if (nodes := _span(start, end))]
        for nodes, start in sorted(spans, key=lambda span: -len(span[0])):
            if anchor in nodes and len(nodes) > 1 and (formula := _spelled_by(start, nodes)):
                _replace(graph, start, nodes, formula)
                break


def _is_a_function_call(node: fx.Node) -> bool:
    call = node.meta.get("call")
    return call is not None and call.inline and call.current is call.layer


def _is_arithmetic(node: fx.Node) -> bool:
    if _is_a_function_call(node):
        return not getattr(node.meta["call"].layer, "keywords", {}).get("inplace")
    is_an_operator = node.op in ("call_function", "call_method") and node.target in _ARITHMETIC
    return is_an_operator and not {"in_place", "stored"} & node.meta.keys()


def _nearby(anchor: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
    nodes = [anchor]
    for node in nodes:
        if len(nodes) <= _LONGEST and _is_arithmetic(node):
            nodes += [each for each in neighbours(node) if each not in nodes]
    return nodes


def _span(start: fx.Node, end: fx.Node) -> list[fx.Node]:
    """The arithmetic that makes `end` from `start` alone, if nothing else reads a part of it."""
    nodes = [end]
    for node in nodes:
        if not _is_arithmetic(node) or len(nodes) > _LONGEST:
            return []
        nodes += [each for each in node.all_input_nodes if each not in (start, *nodes)]
    nodes.sort()
    is_closed = all(user in nodes for node in nodes[:-1] for user in node.users)
    return nodes if is_closed and all(a.next is b for a, b in pairwise(nodes)) else []


def _spelled_by(start: fx.Node, nodes: list[fx.Node]) -> Formula | None:
    def evaluate(x: Tensor) -> Any:
        values = {start: x}
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "call_method":
                values[node] = getattr(args[0], str(node.target))(*args[1:], **kwargs)
            else:
                function: Any = node.meta["call"].layer if "call" in node.meta else node.target
                values[node] = function(*args, **kwargs)
        return values[nodes[-1]]

    return formula_of(evaluate)


def _replace(graph: fx.Graph, start: fx.Node, nodes: list[fx.Node], formula: Formula) -> None:
    call = next(node.meta["call"] for node in nodes if "call" in node.meta)
    *holders, name = call.path
    with graph.inserting_after(nodes[-1]):
        whole = graph.create_node("call_module", "layer", (start,))
    # Under a name of its own, as release 0.1 could put a submodule in the place of the one piece.
    whole.meta["call"] = call._replace(path=(*holders, name + FORMULA), layer=WrittenOut(formula))
    whole.meta["joined"] = [node.target for node in nodes]
    nodes[-1].replace_all_uses_with(whole)
    for node in reversed(nodes):
        graph.erase_node(node)
