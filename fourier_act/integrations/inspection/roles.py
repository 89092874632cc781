"""Tells a model's feed-forward activations from its others, by where their values flow."""

import operator
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import dropwhile
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from fourier_act.integrations.inspection.projections import Mixing, mixing_of
from fourier_act.integrations.inspection.sites import Site
from fourier_act.integrations.inspection.tracing import (
    LayerCall,
    call_of,
    chunked,
    layer_of,
    methods_using,
    trace,
)
from fourier_act.integrations.inspection.traits import name_of, traits_of
from fourier_act.modules.adapted import is_adapted
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.twins import own_class

# Data flow cannot tell these from an MLP. A name is only ever a reason to leave an activation.
ATTENTION = re.compile(
    r"^(?!.*(block|layer|model)).*(attention|attn|deltanet|mamba\d?mixer|mla|mha|mh?sa)(2d)?$"
)
_NEVER = {
    "it is part of an attention layer": ATTENTION,
    "it is part of a squeeze-excite gate": re.compile(r"^se(module|layer|block)?$|squeeze_?excit"),
    "it is part of a pooler": re.compile(r"pooler|attentionpool|pooling(head)?$"),
    "it is part of a router": re.compile(r"router$"),
}
_BESIDE_THE_BLOCKS = re.compile(
    r"^(?!.*model).*(heads?|embed(der|dings?)?|projector|merger|classifier|adapter)$"
)
_MLP = re.compile(r"mlp|ffn|feed_?forward")

_PROJECTING = (F.linear, F.conv1d, F.conv2d, F.conv3d)
_SQUASHING = re.compile(r"(hard_?)?sigmoid|softmax", re.IGNORECASE)
_WEIGHTING = (operator.mul, operator.matmul, torch.mul, torch.matmul, torch.bmm, "mul", "mul_")
_SAME_SHAPE = re.compile(
    r"norm|drop|identity|^(clamp|clip)|^(add|to|float|type_as|contiguous)$", re.IGNORECASE
)
_SAME_MEMORY = re.compile(
    r"drop|identity|^(view|reshape|flatten|contiguous|permute|transpose|to|float)$", re.IGNORECASE
)
_IN_PLACE = re.compile(r"setitem|[a-z]\w*[a-z\d]_")
_POWERS = re.compile(r"^(pow|square)_?$")
_PRODUCTS = re.compile(r"^(mul|truediv|div)_?$")
_ABOUT_SHAPE = (getattr, "size", "dim")
_LIMITS = "it keeps a value within a range, as tanh, sigmoid and softplus do"
_OUTPUT = "its result is an output, whose range a new activation would change"


Graphs = Callable[[nn.Module, str, bool], dict[tuple[int, str], list[fx.Node]]]


class Role(NamedTuple):
    reason: str = ""  # to leave it
    channels: tuple[int, int] | None = None  # their number and axis, where they are known
    hidden: bool = False  # a projection follows it
    convolutional: bool = False
    block: bool = False  # its MLP ends at the width at which it starts
    input_is_read_again: bool = False  # so it matters whether it works in place
    input_is_overwritten: bool = False  # later, so it cannot be kept for backward
    takes_more: bool = False  # than one tensor, as a quantised one takes its scale


def find_roles(
    model: nn.Module, sites: list[Site], graphs: Graphs | None = None
) -> dict[Site, Role]:
    """The reason is empty for the feed-forward activations.

    In a transformer those are the activations of the blocks' MLPs. In any other network they are
    the ones that a projection follows.
    """
    graphs = graphs or cache(calls_in)
    roles = {site: _role(site, graphs) for site in sites}
    parts = list(model.modules())[1:]
    attends = any(ATTENTION.search(type(each).__name__.lower()) for each in parts)
    blocks = {s for s, role in roles.items() if not role.reason and _is_in_a_block(s, role)}
    if attends and any(not roles[site].convolutional for site in blocks):
        chosen, reason = blocks, "it is outside the transformer's feed-forward blocks"
    else:
        ranks = {s: _rank(s, role) for s, role in roles.items() if not role.reason}
        best = min([*ranks.values(), 2])
        chosen, reason = {site for site in ranks if ranks[site] == best}, ""
    for site, role in roles.items():
        if site not in chosen and not role.reason:
            unranked = _LIMITS if site.traits.limiting else "no projection follows"
            roles[site] = role._replace(reason=reason or unranked)
    return roles


def _rank(site: Site, role: Role) -> int:
    """A tanh between two Linears is a hidden activation only in a network that has no others."""
    if site.traits.limiting:
        return 1 if role.hidden else 3
    return 0 if role.hidden or role.convolutional else 2


def _names(site: Site) -> list[str]:
    """Those of the modules around it, but for the model's own, which says nothing of its parts.

    A Sequential has only the name of its attribute.
    """
    names = [
        name if own_class(type(module)) is nn.Sequential else type(module).__name__
        for name, module in site.lineage[1:]
    ]
    return ["", *(name.lower() for name in names)]


def _is_in_a_block(site: Site, role: Role) -> bool:
    names = _names(site)
    is_mlp = role.block or (role.hidden and bool(_MLP.search(f"{names[-1]} {site.name}")))
    return is_mlp and not any(map(_BESIDE_THE_BLOCKS.search, names[1:]))


def _role(site: Site, graphs: Graphs) -> Role:
    role = _experts_role(site.owner) or _traced_role(site, graphs)
    for reason, pattern in _NEVER.items():
        if any(map(pattern.search, _names(site))):
            return role._replace(reason=reason)
    return role


def calls_around(site: Site, graphs: Graphs) -> Iterator[tuple[nn.Module, str, list[fx.Node]]]:
    """The site's calls in the trace of each method that reaches it, in ever more of the model."""
    for depth in reversed(range(len(site.lineage))):
        module = site.lineage[depth][1]
        name = site.lineage[depth + 1][0] if module is not site.owner else site.name
        for method in dict.fromkeys(["forward", *methods_using(module, name)]):
            for contrary in (False, True):
                if nodes := graphs(module, method, contrary).get(site.key):
                    yield module, method, nodes
                    break


def _traced_role(site: Site, graphs: Graphs) -> Role:
    role = None
    for module, method, nodes in calls_around(site, graphs):
        found, settled = zip(*map(_role_of_call, nodes), strict=True)
        merged = _merged(found)
        if all(settled):
            return merged
        if module is site.modules[0] and method == "forward" and any(map(_is_output, nodes)):
            return merged._replace(reason=_OUTPUT)
        if role is None or merged.hidden or merged.input_is_read_again:
            role = merged
    if role is None:
        return Role("no forward that could be followed calls it")
    is_inner = role.hidden or role.input_is_read_again or _precedes_a_projection(site)
    return role if is_inner else role._replace(reason=_OUTPUT)


def _is_output(node: fx.Node) -> bool:
    return not _reach(node, True) and bool(_reach(node, True, lambda each: each.op == "output"))


def _precedes_a_projection(site: Site) -> bool:
    """Whether a projection was made after it, for where the data could not be followed."""
    names = [*(name for name, _ in site.lineage[1:]), site.name]
    for module, name in zip(site.modules, names, strict=True):
        later = dropwhile(lambda child: child[0] != name, module.named_children())  # noqa: B023
        if any(mixing_of(each) for _, child in list(later)[1:] for each in child.modules()):
            return True
    return False


def _merged(roles: tuple[Role, ...]) -> Role:
    """One attribute may be called in several places."""
    channels = {role.channels for role in roles}
    return Role(
        max(role.reason for role in roles),
        channels.pop() if len(channels) == 1 else None,
        any(role.hidden for role in roles),
        any(role.convolutional for role in roles),
        any(role.block for role in roles),
        any(role.input_is_read_again for role in roles),
        any(role.input_is_overwritten for role in roles),
        any(role.takes_more for role in roles),
    )


def _experts_role(owner: nn.Module) -> Role | None:
    """A mixture of experts keeps its projections as weights of shape (experts, rows, columns)."""
    shapes = [weight.shape for weight in owner.parameters(recurse=False) if weight.dim() == 3]
    if len(shapes) < 2 or len({shape[0] for shape in shapes}) > 1 or min(map(min, shapes)) == 1:
        return None
    packed, down = (Counter(pick(shapes, key=torch.Size.numel)[1:]) for pick in (max, min))
    width = next(iter(down - packed), getattr(owner, "intermediate_dim", None))
    return Role("", (width, -1) if width else None, hidden=True, block=True)


def _enters(call: LayerCall) -> bool:
    layer = call.layer
    if not list(layer.children()) or mixing_of(layer) or ATTENTION.search(name_of(layer).lower()):
        return False
    return not is_adapted(layer) and traits_of(layer) is None


def calls_in(
    module: nn.Module, method: str, contrary: bool, training: bool = False
) -> dict[Any, list[fx.Node]]:
    calls: dict[Any, list[fx.Node]] = {}
    for node in trace(module, method, _enters, training, contrary).nodes:
        if (call := call_of(node)) is not None:
            calls.setdefault(call.key, []).append(node)
    return calls


def operation_of(node: fx.Node) -> str:
    return name_of(node.target if call_of(node) is None else layer_of(node))


def projection_in(node: fx.Node) -> Mixing | None:
    """How the node mixes channels. An unentered submodule does, if it holds a projection."""
    layer = layer_of(node)
    if any(node.target is function for function in _PROJECTING):
        return Mixing(axis=-1 if node.target is F.linear else 1)
    if not isinstance(layer, nn.Module) or is_ours(layer):
        return None
    holds_one = any(mixing_of(each) for each in layer.modules())
    return mixing_of(layer) or (Mixing(pointwise=False) if holds_one else None)


def _mixes(node: fx.Node) -> bool:
    projection = projection_in(node)
    return projection is not None and not projection.depthwise


def _reach(
    start: fx.Node, forward: bool, wanted: Callable[[fx.Node], bool] = _mixes
) -> list[fx.Node]:
    """The wanted nodes that no projection stands before, the nearest first."""
    found, seen, queue = [], {start}, deque([start])
    while queue:
        node = queue.popleft()
        for neighbour in node.users if forward else node.all_input_nodes:
            if neighbour not in seen and neighbour.target not in _ABOUT_SHAPE:
                seen.add(neighbour)
                if wanted(neighbour):
                    found.append(neighbour)
                elif not _mixes(neighbour):
                    queue.append(neighbour)
    return found


def _role_of_call(node: fx.Node) -> tuple[Role, bool]:
    """The role of one call, and whether a look at more of the model could not change it."""
    if _is_a_piece(node):
        return Role("it is one piece of a longer formula; make that formula a module"), True
    sources, consumers = _reach(node, False), _reach(node, True)
    chain = _along(consumers[0], _sole_reader, lambda each: True) if consumers else []
    squashes = list(filter(_squashes, chain))
    if any(_reach(each, True, lambda n: n.target in _WEIGHTING) for each in squashes):
        return Role("its MLP computes a gate"), True
    source, consumer = (projection_in(each[0]) if each else None for each in (sources, consumers))
    convolutional = source is not None and source.axis == 1
    block = False
    if source and consumer and source.pointwise and consumer.pointwise:
        # A residual network has 1x1 convolutions on both sides too, but a norm or a sum between.
        direct = not convolutional or not _reach(node, False, _normalises_or_adds)
        block = direct and source.inputs == consumer.outputs
    later = _later_uses(node)
    input_is_overwritten = any(
        _works_in_place(user) and user.args[:1] == (name,) for user, name in later
    )
    role = Role(
        "",
        _channels(node),
        bool(consumers),
        convolutional,
        block,
        bool(later),
        input_is_overwritten,
    )
    role = role._replace(takes_more=len(node.all_input_nodes) > 1)
    # Whether the MLP's result is a gate shows only where it is used.
    used = not squashes and [each.op for each in chain[1:2]] != ["output"]
    return role, bool(sources and consumers) and used


def _sole_reader(node: fx.Node) -> list[fx.Node]:
    """The one node that reads its value. Empty if there are several, or if it is a projection."""
    readers = [user for user in node.users if user.target not in _ABOUT_SHAPE]
    return readers if len(readers) == 1 and not _mixes(readers[0]) else []


def _later_uses(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """What uses its operand's memory after it, and under which name."""
    operand = _along(node, _operands, lambda n: n is node or _aliases(n))[-1]
    names = [operand]
    for name in names:
        names += [user for user in name.users if _aliases(user)]
    uses = ((user, name) for name in names for user in name.users)
    return [(user, name) for user, name in uses if user > node and user.target not in _ABOUT_SHAPE]


def _works_in_place(node: fx.Node) -> bool:
    is_flagged = getattr(layer_of(node), "inplace", False) or node.kwargs.get("inplace")
    return "in_place" in node.meta or bool(is_flagged or _IN_PLACE.fullmatch(operation_of(node)))


def _aliases(node: fx.Node) -> bool:
    return bool(_SAME_MEMORY.search(operation_of(node)))


def _is_a_piece(node: fx.Node) -> bool:
    """Whether it is part of a formula, as in x * sigmoid(x), relu(x) ** 2 or tanh(softplus(x))."""
    operand = node.all_input_nodes[:1]
    if operand and _is_activation(operand[0]) and len(operand[0].users) == 1:
        return True
    # The operand, and what it was scaled or shifted from.
    made_of = _along(node, _operands, lambda n: n is node or _is_scaling(n))
    for user in node.users:
        if len(node.users) == 1 and (_POWERS.match(operation_of(user)) or _is_activation(user)):
            return True
        if _PRODUCTS.match(operation_of(user)) and not _is_scaling(user):
            factors = (_along(n, _operands, _is_scaling)[-1] for n in user.all_input_nodes)
            if all(factor in made_of for factor in factors):
                return True
    return False


def _is_activation(node: fx.Node) -> bool:
    return layer_of(node) is not None and traits_of(layer_of(node)) is not None


def _is_scaling(node: fx.Node) -> bool:
    """Arithmetic of one value with numbers."""
    values = [each for each in node.args if isinstance(each, fx.Node) and each.op != "get_attr"]
    return node.target in (operator.mul, operator.add, operator.truediv) and len(values) == 1


def _squashes(node: fx.Node) -> bool:
    return bool(_SQUASHING.fullmatch(operation_of(node)))


def _normalises_or_adds(node: fx.Node) -> bool:
    return node.target is operator.add or "norm" in operation_of(node).lower()


def _channels(activation: fx.Node) -> tuple[int, int] | None:
    """Its channels and their axis, from a layer next to it, if all between keeps the shape."""
    if not activation.all_input_nodes:
        return None
    node, parts, axis = _whole(activation.all_input_nodes[0])
    for before in _along(node, _operands, _keeps_shape):
        projection, layer = projection_in(before), layer_of(before)
        if projection and projection.outputs and axis in (None, projection.axis):
            return projection.outputs // parts, projection.axis
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d) and axis is None:
            return layer.num_features, 1
    for user in list(activation.users)[:1]:
        for after in _along(user, lambda each: each.users, _keeps_shape):
            if (projection := projection_in(after)) and projection.inputs:
                return projection.inputs, projection.axis
    return None


def _whole(node: fx.Node) -> tuple[fx.Node, Any, Any]:
    """What the node is a chunk of, with the number of chunks and their axis; or the node itself."""
    if node.target is operator.getitem and (chunks := chunked(node.all_input_nodes[0])):
        return node.all_input_nodes[0].all_input_nodes[0], *chunks
    return node, 1, None


def _operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if each.op != "get_attr"]


def _along(
    node: fx.Node,
    onward: Callable[[fx.Node], Iterable[fx.Node]],
    passable: Callable[[fx.Node], bool],
) -> list[fx.Node]:
    nodes = [node]
    while passable(nodes[-1]) and (following := list(onward(nodes[-1]))):
        nodes.append(following[0])
    return nodes


def _keeps_shape(node: fx.Node) -> bool:
    if projection_in(node):
        return False
    return _is_activation(node) or _is_scaling(node) or bool(_SAME_SHAPE.search(operation_of(node)))


def source_of(activation: fx.Node) -> tuple[fx.Node | None, int]:
    """The call of the projection whose channels the activation gets, or one of so many parts."""
    node, parts, axis = _whole(_along(activation, _operands, _keeps_shape)[-1])
    before = _along(node, _operands, _keeps_shape)[-1]
    is_known = axis in (None, -1) and type(parts) is int and mixing_of(layer_of(before))
    return (before, parts) if is_known else (None, 1)
