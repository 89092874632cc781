"""Works out the fusion of one method, from its traces."""

import inspect
import operator
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from fourier_act.integrations.fusion.matching import Match, mlp_around, path_of_call
from fourier_act.integrations.fusion.methods import (
    Fusion,
    fusions_of,
    obstacle_to_fusing,
)
from fourier_act.integrations.fusion.shapes import (
    Equivalent,
    LoneActivation,
    Mlp,
    PackedMlp,
    PlainMlp,
    find,
)
from fourier_act.integrations.fusion.stand_ins import Routes, function_step, route
from fourier_act.integrations.inspection.copies import unfused
from fourier_act.integrations.inspection.projections import is_dense, mixing_of
from fourier_act.integrations.inspection.roles import ATTENTION, source_of
from fourier_act.integrations.inspection.tracing import (
    LayerCall,
    Path,
    Trace,
    call_of,
    methods_using,
    names_in,
    names_reached,
    trace,
)
from fourier_act.integrations.inspection.traits import (
    FUNCTION_NAMES,
    Traits,
    is_function,
    traits_of,
)
from fourier_act.modules.layers import is_fusable, is_intercepted
from fourier_act.modules.parallel import suits_any_shard
from fourier_act.modules.parameters import is_ours

# PyTorch keeps only their output, which the next projection needs anyway.
KEEP_THEIR_OUTPUT = ("relu", "tanh", "sigmoid")
_BLOCKS = ("feed_forward", "gated_feed_forward", "packed_feed_forward")
ABOUT_CLASSES = ("isinstance", "super", "type")
# An autograd Function's `apply`, and torch.is_tensor, see through a stand-in for a value.
NEED_REAL_TENSORS = ("apply", "is_tensor")
_SCALARS = (bool, int, float, str, type(None))


class Request(NamedTuple):
    """What to fuse at a site."""

    layer: Any  # the activation that the site will have
    traits: Traits
    recompute: bool = False
    forced: bool = False  # also where that saves nothing


Requests = dict[tuple[int, str], Request]


def calls_a_block(module: nn.Module) -> bool:
    """Whether its own code is fused already, as that of fa.FeedForward is."""
    return bool(methods_using(module, *_BLOCKS))


def traces_of(module: nn.Module, method: str, is_split: bool) -> list[Trace]:
    """In both modes, and once with the other side of each branch on an argument."""
    run = partial(trace, module, method, lambda call: is_split and _is_part_of_an_mlp(call))
    return [run(training=True), run(), run(training=True, contrary=True, optional=True)]


def _is_part_of_an_mlp(call: LayerCall) -> bool:
    layer, forward = call.layer, unfused(type(call.layer)).forward
    return (
        any(map(mixing_of, layer.children()))
        and not (mixing_of(layer) or is_ours(layer) or is_intercepted(layer))
        and not ATTENTION.search(type(layer).__name__.lower())
        and not calls_a_block(layer)
        and not hasattr(forward, "__wrapped__")  # A decorator may need its module's real type.
    )


def fusion_for(asked: Requests, module: nn.Module, method: str, is_split: bool) -> Fusion:
    if obstacle_to_fusing(module, method) or calls_a_block(module):
        return Fusion()
    earlier = fusions_of(module).get(method, Fusion())
    is_split = is_split or bool(earlier.entered)
    traces = traces_of(module, method, is_split)
    function = getattr(unfused(type(module)), method)
    # A lone activation needs no trace that reaches it.
    mentioned = [name for name in names_in(function) if (id(module), name) in asked]
    requests: dict[Path, Request] = {(name,): asked[id(module), name] for name in mentioned}
    requests |= _requests(asked, traces, earlier, method)
    matches = _matches(traces, requests)

    routes: Routes = {}
    layers: set[Path] = set()
    for node, match in matches.items():
        request = requests[path_of_call(node)]
        *inner, end = _routes(match, request)
        if any(routes.get(each) for each in inner) or routes.get(end, True) is None:
            return Fusion()  # An MLP of one mode is the start of another's.
        routes |= {**dict.fromkeys(inner), end: _mlp(node, match, request)}
        layers |= {path_of_call(each) for each in match.nodes if call_of(each)}
    for path, lone in _lone_activations(traces, requests).items():
        if path not in layers:
            routes[route(".".join(path))] = lone
            layers.add(path)

    holders = {path[:end] for path in layers for end in range(1, len(path))}
    entered = {path: unfused(type(find(module, path))) for path in sorted(holders)}
    mlps = [mlp for mlp in routes.values() if mlp]
    is_whole = len(mlps) == 1 and _is_whole(module, function, traces, list(matches.values()))
    if not is_whole and any(type(mlp) is PackedMlp and not mlp.first for mlp in mlps):
        return Fusion()  # No stand-in comes before its chunk.
    names = names_reached(module, method)
    names = names.union(*(names_reached(find(module, path), "forward") for path in entered))
    # A stand-in for a layer can answer isinstance, but type() would tell it from the layer.
    if "type" in names or not (is_whole or names.isdisjoint(NEED_REAL_TENSORS)):
        return Fusion()
    functions = {(): function} | {path: kind.forward for path, kind in entered.items()}
    # One kernel for several operators is faster at any size, unless it needs stand-ins.
    has_a_faster_kernel = is_whole and requests[mlps[0].act].traits.composite
    dropouts = (each for mlp in mlps for each in (mlp.dropout, mlp.output_dropout))
    return Fusion(
        routes=routes,
        paths=dict.fromkeys(sorted(layers), False) | dict.fromkeys(entered, True),
        whole=mlps[0] if is_whole else None,
        length=len(module) if isinstance(module, nn.Sequential) else None,
        settings=tuple(each for at, f in functions.items() for each in _settings(module, at, f)),
        idle=tuple(dict.fromkeys(path for match in matches.values() for path in match.idle)),
        entered=tuple(entered.items()),
        eager_only=not is_whole and not names.isdisjoint(ABOUT_CLASSES),
        optional=all(mlp.equivalent for mlp in mlps) and not has_a_faster_kernel,
        dropouts=tuple(dict.fromkeys(each for each in dropouts if isinstance(each, tuple))),
    )


def _requests(
    asked: Requests, traces: list[Trace], earlier: Fusion, method: str
) -> dict[Path, Request]:
    """By path. What an earlier patch fused in this method stays fused."""
    kept = {mlp.act: mlp for mlp in earlier.mlps}
    requests = {}
    for call in (call for each in traces for call in each.calls):
        if call.inline and len(call.path) == 1 and method != "forward":
            continue  # Function calls are numbered within a forward.
        if call.key in asked:
            requests[call.path] = asked[call.key]
        elif call.path in kept and (traits := traits_of(call.current)):
            requests[call.path] = Request(call.current, traits, kept[call.path].recompute, True)
    return requests


def _matches(traces: list[Trace], requests: dict[Path, Request]) -> dict[fx.Node, Match]:
    """The MLPs that are worth fusing, by their activations' nodes in all the traces."""
    found: dict[Path, dict[fx.Node, Match]] = defaultdict(dict)
    calls = [node for each in traces for node in each.nodes if call_of(node)]
    taken: set[fx.Node] = set()
    for node in calls:
        request = requests.get(path_of_call(node))
        if request and (match := mlp_around(node, taken)) and _can_start(match, node, request):
            found[path_of_call(node)][node] = match
            if _saves(match, request):
                taken.update(match.nodes)
    chosen: dict[fx.Node, Match] = {}
    for path, matches in found.items():
        # The layers that start an MLP get stand-ins, so they must never be called for another end.
        inside = {node for match in matches.values() for node in match.nodes}
        starts = {
            path_of_call(node)
            for match in matches.values()
            for node in match.nodes
            if call_of(node) and match.x in node.args
        }
        is_sole_use = all(node in inside for node in calls if path_of_call(node) in starts)
        if is_sole_use and any(_saves(match, requests[path]) for match in matches.values()):
            chosen |= matches
    return chosen


def _can_start(match: Match, activation: fx.Node, request: Request) -> bool:
    """With no projection before it, a function has no stand-in, and a change in place shows."""
    is_a_call = activation.meta["call"].inline and is_function(request.layer)
    return match.nodes[0] is not activation or not (request.traits.inplace or is_a_call)


def _saves(match: Match, request: Request) -> bool:
    if not (request.traits.exact or is_fusable(request.layer) or request.recompute):
        return False
    if "up" in match.fields or match.shape is PackedMlp:
        return True
    formula = request.traits.formula
    keeps_input = formula is None or formula.name not in KEEP_THEIR_OUTPUT
    is_asked_for = request.forced or (request.recompute and "first" in match.fields)
    return "last" in match.fields and (keeps_input or match.drops or is_asked_for)


def _routes(match: Match, request: Request) -> list[str]:
    """That of each value in the MLP, as the stand-ins will spell it."""
    routes: dict[fx.Node, str] = {}
    for node in match.nodes:
        call = call_of(node)
        operands = [
            routes[each] for each in node.args if isinstance(each, fx.Node) and each in routes
        ]
        if call is not None and call.inline and is_function(request.layer):
            step = function_step(call.layer.func, (), call.layer.keywords)
        elif call is not None:
            step = ".".join(call.path)
        elif node.target is F.dropout:
            step = function_step(F.dropout, node.args[1:], node.kwargs)
        elif node.target is operator.getitem:
            step = f"half{node.args[1]}"
        elif node.target is operator.mul:
            step = "mul"
        else:  # the chunk, of which only the halves count
            routes[node] = operands[0] if operands else "x"
            continue
        routes[node] = route(step, *operands)
    return list(routes.values())


def _mlp(activation: fx.Node, match: Match, request: Request) -> Mlp:
    mlp = match.shape(path_of_call(activation), _equivalent(request), **match.fields)
    if activation.meta["call"].inline and is_function(request.layer):
        mlp = replace(mlp, function=request.layer)
    if match.shape is PlainMlp and not mlp.first:
        mlp = replace(mlp, source=_source(activation))
    return replace(mlp, recompute=request.recompute and bool(mlp.first and mlp.last))


def _equivalent(request: Request) -> Equivalent | None:
    formula = request.traits.formula
    return Equivalent.of(request.layer, formula) if formula and request.traits.exact else None


def _source(activation: fx.Node) -> Path:
    source = source_of(activation)
    return path_of_call(source) if source and is_dense(source.meta["call"].layer) else ()


def _lone_activations(traces: list[Trace], requests: dict[Path, Request]) -> dict[Path, Mlp]:
    """Outside an MLP a stand-in puts one kernel for several operators, or tells of a shard."""
    sources: dict[Path, set[Path]] = {path: set() for path in sorted(requests)}
    for node in (node for each in traces for node in each.nodes if call_of(node)):
        if path_of_call(node) in requests:
            sources[path_of_call(node)].add(_source(node))
    lone: dict[Path, Mlp] = {}
    for path, found in sources.items():
        layer, traits = requests[path][:2]
        source = found.pop() if len(found) == 1 else ()
        if is_ours(layer) and source and not suits_any_shard(layer):
            lone[path] = LoneActivation(path, source=source)
        elif traits.exact and traits.composite and not traits.inplace and len(path) == 1:
            lone[path] = LoneActivation(path, _equivalent(requests[path]))
    return lone


def _settings(module: nn.Module, path: Path, function: Any) -> list[tuple[Path, Any]]:
    """The flags and numbers that a method of the module at `path` mentions, also in its configs."""
    names, owner = sorted(names_in(function) - {"training"}), find(module, path)
    values = {(*path, name): inspect.getattr_static(owner, name, ...) for name in names}
    for holder in names:
        if not callable(config := vars(owner).get(holder)):
            fields = getattr(config, "__dict__", {})
            values |= {(*path, holder, name): fields.get(name, ...) for name in names}
    return [(at, value) for at, value in values.items() if type(value) in _SCALARS]


def _is_whole(module: nn.Module, function: Any, traces: list[Trace], matches: list[Match]) -> bool:
    """Whether the method is one MLP and nothing else, so that its code need not run."""
    if len(matches) != len(traces):
        return False
    for each, match in zip(traces, matches, strict=True):
        *nodes, output = each.nodes
        if nodes != [match.x, *match.nodes] or output.args != (match.nodes[-1],):
            return False
        if not each.exact or each.stores or any(len(call.path) > 1 for call in each.calls):
            return False
    if function is nn.Sequential.forward:
        return type(module).__iter__ is nn.Sequential.__iter__  # type: ignore[attr-defined]
    # A trace shows no print, global flag or helper function, so the code may mention none.
    if function.__closure__ or function.__kwdefaults__ or hasattr(function, "__wrapped__"):
        return False
    known = {call.path[0] for call in traces[0].calls} | {"chunk", "nn", "functional"}
    known |= {path[0] for path, _ in _settings(module, (), function)} | FUNCTION_NAMES
    others = (function.__globals__.get(name) for name in names_in(function) - known)
    return all(any(each is allowed for allowed in (torch, nn, F)) for each in others)
