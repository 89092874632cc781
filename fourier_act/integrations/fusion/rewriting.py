"""The forward of a method whose trace shows all that it does, with its MLPs fused."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from fourier_act.integrations.fusion.matching import Match
from fourier_act.integrations.fusion.shapes import Mlp, find
from fourier_act.integrations.inspection.tracing import Path, Trace, call_of

# Takes the module, its MLPs, and the method's own arguments.
Forward = Callable[..., Any]
# By their source, so that torch.compile finds the same code in all of a model's blocks.
_written: dict[str, Forward] = {}


def only_an_mlp(module: nn.Module, mlps: tuple[Mlp], x: Tensor) -> Tensor:
    return mlps[0].forward(module, x)


def call_layer(module: nn.Module, path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return find(module, path)(*args, **kwargs)


def rewritten(trace: Trace, matches: list[Match]) -> Forward:
    """The same calls in the same order, as Python that torch.fx writes, with one for each MLP."""
    *nodes, output = trace.nodes
    first = matches[0]
    if nodes == [first.x, *first.nodes] and output.args == (first.nodes[-1],):
        return only_an_mlp

    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    module, mlps = graph.placeholder("module"), graph.placeholder("mlps")
    inside = {node: number for number, match in enumerate(matches) for node in match.nodes}
    for node in trace.nodes:
        if node.op == "placeholder":
            values[node] = graph.placeholder(f"input_{len(values)}")
        elif node in inside:
            match = matches[inside[node]]
            if node is match.nodes[-1]:
                mlp = graph.call_function(operator.getitem, (mlps, inside[node]))
                values[node] = graph.call_method("forward", (mlp, module, values[match.x]))
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if call := call_of(node):
                values[node] = graph.call_function(call_layer, (module, call.path, *args), kwargs)
            else:
                target = node.meta.get("in_place", node.target)
                values[node] = graph.create_node(node.op, target, args, kwargs)
    written = fx.GraphModule(nn.Module(), graph)
    return _written.setdefault(written.code, written.forward)
