"""Works out the fusion of one method, from its traces."""

import inspect
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import fx, nn

from fourier_act.integrations.fusion.assumptions import Assumptions, assumptions_of
from fourier_act.integrations.fusion.equivalents import equivalent_of
from fourier_act.integrations.fusion.matching import Match, mlp_around, path_of_call
from fourier_act.integrations.fusion.rebuilding import REBUILT
from fourier_act.integrations.fusion.rewriting import Forward, rewritten
from fourier_act.integrations.fusion.shapes import (
    LoneActivation,
    Mlp,
    PackedMlp,
    PlainMlp,
)
from fourier_act.integrations.inspection.copies import unfused
from fourier_act.integrations.inspection.projections import calls_linear, is_dense, mixing_of
from fourier_act.integrations.inspection.roles import ATTENTION, source_of
from fourier_act.integrations.inspection.sites import method_with_calls
from fourier_act.integrations.inspection.tracing import (
    LayerCall,
    Path,
    Trace,
    call_of,
    flags_in_a_trace,
    layer_of,
    methods_using,
    names_in,
    trace,
)
from fourier_act.integrations.inspection.traits import (
    Traits,
    examined,
    is_function,
    name_of,
    traits_of,
)
from fourier_act.modules import mlp as blocks
from fourier_act.modules.elementwise import WithBuiltin
from fourier_act.modules.layers import is_fusable, is_intercepted
from fourier_act.modules.parallel import suits_any_shard
from fourier_act.modules.parameters import is_ours

# PyTorch keeps only their output, which the next projection needs anyway.
KEEP_THEIR_OUTPUT = ("relu", "tanh", "sigmoid")
_BLOCKS = (blocks.feed_forward, blocks.gated_feed_forward, blocks.packed_feed_forward)


class Request(NamedTuple):
    """What to fuse at a site."""

    layer: Any  # the activation that the site will have
    traits: Traits
    recompute: bool = False
    forced: bool = False  # also where that saves nothing


Requests = dict[tuple[int, str], Request]
# The projection before each activation that has to know whether it gets one rank's columns.
Sources = dict[Path, Path]


@dataclass
class Variant:
    """A method's fused forward, in training or in evaluation."""

    assumptions: Assumptions
    arguments: tuple[str, ...]
    forward: Forward
    mlps: tuple[Mlp, ...]
    sources: Sources


@dataclass
class Fusion:
    """How a method runs. A pickle holds the first three fields, from which the rest follows."""

    places: dict[Path, bool] = field(default_factory=dict)  # activations, and whether to recompute
    is_split: bool = False  # whether an MLP may be spread over submodules, as BERT's is
    # If submodules have replaced function calls in the method's own code, all of those calls.
    replaced_calls: tuple[str, ...] = ()

    variants: tuple[Variant, ...] = ()  # With none that suits, the method's own code runs.
    mlps: tuple[Mlp, ...] = ()
    rebuilds: bool = False  # whether that code runs under `Rebuilding`
    sources: Sources = field(default_factory=dict)
    optional: bool = False  # whether the model's own code is as good for a small inference
    dropping: tuple[Path, ...] = ()  # the submodules that may drop values in an MLP

    def __reduce__(self) -> Any:
        return Fusion, (self.places, self.is_split, self.replaced_calls)

    def __deepcopy__(self, copies: Any) -> "Fusion":
        return self  # It holds paths, and no part of the model.


def calls_a_block(module: nn.Module) -> bool:
    """Whether its own code is fused already, as that of fa.FeedForward is."""
    for method in methods_using(module, *map(name_of, _BLOCKS)):
        function = inspect.unwrap(getattr(unfused(type(module)), method))
        mentioned = map(function.__globals__.get, names_in(function))
        if any(each is ours for each in mentioned for ours in (blocks, *_BLOCKS)):
            return True
    return False


def fusion_for(
    asked: Requests, module: nn.Module, method: str, is_split: bool, earlier: Fusion
) -> Fusion:
    """What the `earlier` fusion of the method has fused stays fused."""

    def requests_in(traced: Trace) -> dict[Path, Request]:
        return _requests(asked, traced, earlier, has_calls)

    has_calls = method == method_with_calls(module)
    is_split = is_split or earlier.is_split
    entered = _holders_of_split_mlps(module, method, requests_in) if is_split else []
    exact = exact_traces(module, method, entered)
    traces = [each for _, each in exact] or [
        trace(module, method, lambda call: call.path in entered, training=True)
    ]
    requests = {path: each for traced in traces for path, each in requests_in(traced).items()}
    variants = [_variant(assumed, traced, requests) for assumed, traced in exact]
    mlps = [mlp for each in variants if each for mlp in each.mlps]
    # Under a function mode PyTorch's encoder leaves its fast path, which gives zeros for padding.
    may_rebuild = not any(isinstance(each, nn.TransformerEncoder) for each in module.modules())
    if may_rebuild and not exact:
        mlps = _rebuilt_mlps(traces[0], requests)
    mlps = [mlp for mlp in mlps if not isinstance(mlp, LoneActivation)]

    sources = _sources(traces[0], requests)
    calls = [call for call in traces[0].calls if call.inline and len(call.path) == 1]
    now = [requests[call.path].layer if call.path in requests else call.current for call in calls]
    is_replaced = has_calls and not all(map(is_function, now))
    dropouts = [each for mlp in mlps for each in (mlp.dropout, mlp.output_dropout)]
    return Fusion(
        places=dict.fromkeys(sources, False)
        | {mlp.act: requests[mlp.act].recompute for mlp in mlps},
        is_split=bool(entered),
        replaced_calls=inline_calls(traces[0]) if is_replaced else (),
        variants=tuple(each for each in variants if each and (mlps or is_replaced)),
        mlps=tuple(dict.fromkeys(mlps)),
        rebuilds=may_rebuild and bool(mlps),
        sources=sources,
        optional=not (is_replaced or sources)
        and all(_is_as_fast_unfused(requests[mlp.act]) for mlp in mlps),
        dropping=(*entered, *{each for each in dropouts if isinstance(each, tuple)}),
    )


def _is_as_fast_unfused(request: Request) -> bool:
    """On a small input."""
    return request.traits.traced or (request.traits.exact and not request.traits.composite)


def inline_calls(traced: Trace) -> tuple[str, ...]:
    """The activation functions that the method's own code calls."""
    own = (call for call in traced.calls if call.inline and len(call.path) == 1)
    return tuple(name_of(call.layer) for call in own)


def exact_traces(
    module: nn.Module, method: str, entered: Collection[Path] = ()
) -> list[tuple[Assumptions, Trace]]:
    """One for each mode that the code tells apart. Empty if a trace could miss something."""
    found = []
    for training in (False, True):
        assumed = assumptions_of(module, method, entered, flags_in_a_trace(training))
        if not assumed.is_complete:
            return []
        traced = trace(module, method, lambda call: call.path in entered, training)
        if not assumed.explain(traced) or any(map(_unpacks_a_layers_result, traced.nodes)):
            return []
        found.append((assumed, traced))
        if not any(path[-1] == "training" for path in assumed.values):
            break
    return found if len({inline_calls(each) for _, each in found}) == 1 else []


def _unpacks_a_layers_result(node: fx.Node) -> bool:
    """A part of it may be None, which a placeholder never is."""
    is_item = node.target is operator.getitem and isinstance(node.args[1], int | str)
    return is_item and call_of(node.args[0]) is not None


def _holders_of_split_mlps(
    module: nn.Module, method: str, requests_in: Callable[[Trace], dict[Path, Request]]
) -> list[Path]:
    """The submodules that hold some layers of an MLP, and not all of them."""
    entered: list[Path] = []

    def enters(call: LayerCall) -> bool:
        if may_be_a_part := _may_be_part_of_an_mlp(call.layer):
            entered.append(call.path)
        return may_be_a_part

    traced = trace(module, method, enters, training=True)
    holders: set[Path] = set()
    for match in _matches(traced, requests_in(traced)).values():
        layers = [path_of_call(node) for node in match.nodes if call_of(node)]
        around = [{each for each in entered if path[: len(each)] == each} for path in layers]
        if not set.intersection(*around):
            holders.update(*around)
    return sorted(holders)


def _may_be_part_of_an_mlp(layer: nn.Module) -> bool:
    return (
        any(mixing_of(each) or traits_of(each) for each in layer.children())
        and not (mixing_of(layer) or traits_of(layer) or is_intercepted(layer))
        and not ATTENTION.search(type(layer).__name__.lower())
        and not calls_a_block(layer)
    )


def _requests(
    asked: Requests, traced: Trace, earlier: Fusion, has_calls: bool
) -> dict[Path, Request]:
    requests = {}
    for call in traced.calls:
        if call.inline and len(call.path) == 1 and not has_calls:
            continue  # Function calls are numbered within one method.
        if call.key in asked:
            requests[call.path] = asked[call.key]
        elif call.path in earlier.places and (traits := traits_of(call.current)):
            traits = examined(call.current, traits)
            requests[call.path] = Request(call.current, traits, earlier.places[call.path], True)
    return requests


def _matches(traced: Trace, requests: dict[Path, Request]) -> dict[fx.Node, Match]:
    """The MLPs that are worth fusing, by their activations' nodes."""
    found: dict[fx.Node, Match] = {}
    taken: set[fx.Node] = set()
    for node in filter(call_of, traced.nodes):
        request = requests.get(path_of_call(node))
        if not (request and (match := mlp_around(node, taken)) and _saves(match, request)):
            continue
        # With no projection before it, a change in place could be meant for other code.
        if match.nodes[0] is not node or not request.traits.inplace or _is_private(match.x):
            found[node] = match
            taken.update(match.nodes)
    return found


def _is_private(node: fx.Node) -> bool:
    """Whether it is a new tensor with one reader, and not an operand that a layer passed on."""
    layer = layer_of(node)
    has_weights = isinstance(layer, nn.Module) and bool(list(layer.parameters()))
    is_computed = node.target in (operator.add, operator.mul) and "in_place" not in node.meta
    return len(node.users) == 1 and (has_weights or is_computed)


def _saves(match: Match, request: Request) -> bool:
    if not (has_a_kernel(request.layer, request.traits) or request.recompute):
        return False
    if "up" in match.fields or match.shape is PackedMlp:
        return True
    is_asked_for = request.forced or (request.recompute and "first" in match.fields)
    return "last" in match.fields and (_keeps_input(request) or match.drops or is_asked_for)


def has_a_kernel(layer: Any, traits: Traits) -> bool:
    return traits.exact or traits.traced or is_fusable(layer)


def _keeps_input(request: Request) -> bool:
    return request.traits.formula is None or request.traits.formula.name not in KEEP_THEIR_OUTPUT


def _variant(assumed: Assumptions, traced: Trace, requests: dict[Path, Request]) -> Variant | None:
    matches = _matches(traced, requests)
    mlps = [_mlp(node, match, requests[path_of_call(node)]) for node, match in matches.items()]
    # A submodule may take the place of any other function call, now or later.
    for node in traced.nodes:
        if (call := call_of(node)) and call.inline and node not in matches:
            matches[node] = Match(node.all_input_nodes[0], [node])
            mlps.append(LoneActivation(call.path, function=call.layer))
    if not mlps:
        return None
    assumed.idle += [path for match in matches.values() for path in match.idle]
    fused = {mlp.act for mlp in mlps if mlp.first}
    return Variant(
        assumed,
        tuple(str(node.target) for node in traced.nodes if node.op == "placeholder"),
        rewritten(traced, list(matches.values())),
        tuple(mlps),
        {path: each for path, each in _sources(traced, requests).items() if path not in fused},
    )


def _mlp(activation: fx.Node, match: Match, request: Request) -> Mlp:
    call = activation.meta["call"]
    function = call.layer if call.inline else None
    equivalent = equivalent_of(request.layer, request.traits)
    mlp = match.shape(call.path, equivalent, function, **match.fields)
    return replace(mlp, recompute=request.recompute and bool(mlp.first and mlp.last))


def _rebuilt_mlps(traced: Trace, requests: dict[Path, Request]) -> list[Mlp]:
    """Those that keep less under `Rebuilding`."""
    mlps = []
    for node, match in _matches(traced, requests).items():
        request = requests[path_of_call(node)]
        is_plain = match.shape is PlainMlp and not match.drops
        reads_it = any(each > node and _is_linear(each) for each in match.nodes)
        if is_plain and reads_it and _reaches_a_kernel(request):
            mlps.append(_mlp(node, match, request._replace(recompute=False)))
    return mlps


def _reaches_a_kernel(request: Request) -> bool:
    """When the module's own code calls it."""
    layer, traits = request[:2]
    if traits.composite:
        return runs_by_itself(layer, traits)
    if traits.formula and traits.formula.name in REBUILT and has_a_kernel(layer, traits):
        return not traits.inplace
    return is_fusable(layer) and not isinstance(layer, WithBuiltin)


def runs_by_itself(layer: Any, traits: Traits) -> bool:
    """Whether it is a module of several operators, whose own forward can become one kernel."""
    is_torchs = type(layer).__module__.startswith("torch.")  # Tools find those by their type.
    is_a_module = isinstance(layer, nn.Module) and not is_torchs
    return (
        is_a_module and traits.composite and (traits.exact or traits.traced) and not traits.inplace
    )


def _is_linear(node: fx.Node) -> bool:
    return (call := call_of(node)) is not None and calls_linear(call.layer)


def _sources(traced: Trace, requests: dict[Path, Request]) -> Sources:
    found: dict[Path, set[Path]] = {}
    for node in filter(call_of, traced.nodes):
        request, source = requests.get(path_of_call(node)), source_of(node)
        if request and is_ours(request.layer) and not suits_any_shard(request.layer):
            path = path_of_call(source) if source and is_dense(source.meta["call"].layer) else ()
            found.setdefault(path_of_call(node), set()).add(path)
    return {path: source for path, (source, *others) in found.items() if source and not others}
