"""The forward of a method in which a named patch has put submodules in the place of function calls.

It makes the method's calls in their order, as Python that torch.fx writes from a trace.
"""

import inspect
import operator
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fourier_act.contract import private
from fourier_act.integrations.inspection.projections import mixing_of
from fourier_act.integrations.inspection.residuals import as_module, is_residual
from fourier_act.integrations.inspection.sites import Site, method_with_calls
from fourier_act.integrations.inspection.tracing import (
    LayerCall,
    Trace,
    call_of,
    flags_in_a_trace,
    layer_of,
    methods_using,
    trace,
)
from fourier_act.integrations.inspection.traits import (
    FUNCTION_NAMES,
    WrittenOut,
    known_formula,
    name_of,
)
from fourier_act.integrations.methods.assumptions import Assumptions, assumptions_of
from fourier_act.modules.adapted import is_adapted, live_module
from fourier_act.ops.router import activate

UNSEEN = "it is a function call in a forward that a trace cannot show; make it a submodule"
# By their source, so that torch.compile finds the same code in all of a model's blocks.
_written: dict[str, Any] = {}
_MOST_WRITTEN = 1024


@dataclass
class Rewriting:
    """For training or for evaluation, or for both if the method does not tell them apart."""

    assumptions: Assumptions
    forward: Any
    calls: list[LayerCall]  # of activation functions, without their owner


def rewritings(module: nn.Module, method: str) -> list[Rewriting]:
    """Empty if a trace could miss something."""
    found = []
    for training in (False, True):
        assumed = assumptions_of(module, method, flags_in_a_trace(training))
        if not assumed.is_complete:
            return []
        traced = trace(module, method, training=training)
        if not assumed.explain(traced) or any(map(_unpacks_a_layers_result, traced.nodes)):
            return []
        calls = [call._replace(owner=None) for call in traced.calls if call.inline]  # type: ignore[arg-type]
        found.append(Rewriting(assumed, _forward(module, traced), calls))
        if not any(path[-1] == "training" for path in assumed.values):
            break
    return found if len({names_of_calls(each) for each in found}) == 1 else []


def names_of_calls(rewriting: Rewriting) -> tuple[str, ...]:
    return tuple(name_of(call.layer) for call in rewriting.calls)


def _unpacks_a_layers_result(node: fx.Node) -> bool:
    """A part of it may be None, which a placeholder never is."""
    is_item = node.target is operator.getitem and isinstance(node.args[1], int | str)
    return is_item and layer_of(node.args[0]) is not None


def in_place(name: str, target: Any, operand: Any) -> Any:
    """torch.fx would write `a += b`, which for a number changes what `a` means from there on."""
    return getattr(operator, name)(target, operand)


def _forward(module: nn.Module, traced: Trace) -> Any:
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in traced.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if (call := call_of(node)) is None:
            if changed := node.meta.get("in_place"):
                values[node] = graph.call_function(in_place, (changed.__name__, *args))
            else:
                values[node] = graph.create_node(node.op, node.target, args, kwargs)
        elif not call.inline or call.path[-1] in private.children(module):
            values[node] = graph.call_module(".".join(call.path), args, kwargs)
        elif isinstance(call.layer, WrittenOut):
            values[node] = graph.call_function(activate, (call.layer.op, *args))
        else:
            values[node] = graph.call_function(call.layer.func, args, call.layer.keywords)
    code = graph.python_code("self")
    if code.src not in _written:
        if len(_written) >= _MOST_WRITTEN:
            _written.clear()
        exec(code.src, scope := dict(code.globals))
        _written[code.src] = scope["forward"]
    return _written[code.src]


def follow_settings(module: nn.Module, before: Rewriting, now: Rewriting) -> None:
    """A residual curve's base is the call that it replaced, with the arguments that has now."""
    for old, new in zip(before.calls, now.calls, strict=True):
        curve = private.children(module).get(name := new.path[-1])
        if _settings(old.layer) == _settings(new.layer):
            continue
        if is_residual(curve):
            formula = known_formula(new.layer)
            base = formula.module() if formula else as_module(new.layer)
            setattr(module, name, curve.on(base).train(curve.training))
        elif is_adapted(curve) and is_residual(live_module(curve)):
            raise RuntimeError(
                f"{type(module).__name__} now calls {name_of(new.layer)} with other arguments, and "
                "an adapter's curve has the old ones in its base: make that function a submodule"
            )


def _settings(function: Any) -> Any:
    return function.formula if isinstance(function, WrittenOut) else function.keywords


def makes_no_call_for_none(module: nn.Module, method: str) -> bool:
    """Whether its own code can serve that input, of which a placeholder tells nothing."""
    traced = trace(module, method, training=module.training, inputs=[None])
    return not any(call.inline for call in traced.calls)


def obstacle_to_rewriting(site: Site) -> str:
    method = str(method_with_calls(site.owner))
    parameters = inspect.signature(getattr(site.owner, method)).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(named) != 1 or not rewritings(site.owner, method):
        return UNSEEN
    # Such a method, called by itself, would go on using the old function with the new weights.
    functions = {name_of(site.layer)} if name_of(site.layer) in FUNCTION_NAMES else FUNCTION_NAMES
    calling = set(methods_using(site.owner, *functions)) - {method}
    calling |= set(methods_using(site.owner, *calling))
    layers = [name for name, child in site.owner.named_children() if mixing_of(child)]
    if others := calling.intersection(methods_using(site.owner, *layers)) - {method}:
        return f"it is a function call that {min(others)} makes too; make it a submodule"
    return ""
