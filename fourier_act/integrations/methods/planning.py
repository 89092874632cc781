"""Decides how each activation is to run, and asks that of the methods around it."""

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import nn

from fourier_act.fuser import CannotFuse, Fused, examine
from fourier_act.integrations.inspection.readers import Neighbours, neighbours_of
from fourier_act.integrations.inspection.roles import calls_in, find_roles
from fourier_act.integrations.inspection.sites import Site, method_with_calls, placement
from fourier_act.integrations.inspection.tracing import Path, methods_using, names_in
from fourier_act.integrations.inspection.traits import formula_of, operators_in
from fourier_act.integrations.methods import parsing, rewriting
from fourier_act.integrations.methods.equivalents import Equivalent, Known, equivalent_of
from fourier_act.integrations.methods.patched import (
    Request,
    code_of,
    obstacle_to_patching,
    requests_of,
    set_requests,
)
from fourier_act.integrations.methods.reading import find
from fourier_act.integrations.methods.rebuilding import REBUILT
from fourier_act.integrations.methods.stages import BlockStage, suit_any_axis
from fourier_act.modules import mlp
from fourier_act.modules.layers import is_fusable
from fourier_act.modules.parallel import suits_any_shard
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.recompute import can_replay
from fourier_act.modules.twins import own_class

OVERWRITTEN = "the model overwrites its input, which a kernel needs for backward"
# PyTorch keeps only their output, which the next projection needs anyway.
_KEEP_THEIR_OUTPUT = ("relu", "tanh", "sigmoid")
_REBUILT = {"gelu_tanh", *(function.__name__ for function in REBUILT)}
_BLOCKS = mlp.feed_forward, mlp.gated_feed_forward, mlp.packed_feed_forward, mlp.run_block


@dataclass
class Treatment:
    """How an activation runs after the patch."""

    equivalent: Equivalent | None = None
    block: BlockStage | None = None
    module: nn.Module | None = None  # at which the block's paths start
    is_kernel: bool = False  # whether its own forward is one kernel
    rebuilt_for: str = ""  # the operator or layer that reads its output
    is_new: bool = False  # whether this patch has changed any of that
    no_block: str = ""  # why it is in none
    no_gain: str = ""  # why it has none of these


def treat(
    model: nn.Module, sites: list[Site], recompute: bool | None, forced: Collection[Site] = ()
) -> dict[Site, Treatment]:
    """With no `recompute`, a block stays as it was. A `forced` one need not save anything."""
    for owner in dict.fromkeys(site.owner for site in sites if site.inline):
        _rewrite_calls(owner)
    planner = _Planner(model, recompute)
    treatments = {site: planner.treatment(site, site in forced) for site in sites}
    for module, requests in planner.requests.items():
        if requests_of(module) or any(each != Request() for each in requests.values()):
            set_requests(module, requests)
    return treatments


def _rewrite_calls(owner: nn.Module) -> None:
    """If submodules stand in the place of its function calls."""
    method, requests = str(method_with_calls(owner)), requests_of(owner)
    found = rewriting.rewritings(owner, method)
    if found and any(hasattr(owner, call.path[-1]) for call in found[0].calls):
        calls = rewriting.names_of_calls(found[0])
        set_requests(
            owner, requests | {method: replace(requests.get(method, Request()), calls=calls)}
        )


def calls_a_block(module: nn.Module) -> bool:
    """Whether its own code is fused already, as that of fa.FeedForward is."""
    for method in methods_using(module, *(each.__name__ for each in _BLOCKS)):
        function = inspect.unwrap(getattr(own_class(type(module)), method))
        mentioned = map(function.__globals__.get, names_in(function))
        if any(each is ours for each in mentioned for ours in (mlp, *_BLOCKS)):
            return True
    return False


class _Planner:
    def __init__(self, model: nn.Module, recompute: bool | None) -> None:
        self.model, self.recompute = model, recompute
        self.graphs = cache(partial(calls_in, training=True))
        self.requests: dict[nn.Module, dict[str, Request]] = {}

    def _request(self, module: nn.Module, method: str) -> Request:
        return self.requests.get(module, requests_of(module)).get(method, Request())

    def _ask(self, module: nn.Module, method: str, **fields: Any) -> bool:
        """Returns whether that is a change."""
        before = self._request(module, method)
        self.requests.setdefault(module, requests_of(module))[method] = replace(before, **fields)
        return self._request(module, method) != before

    def treatment(self, site: Site, is_forced: bool) -> Treatment:
        if calls_a_block(site.owner):
            return Treatment(no_gain="it is fused already", no_block="its own code calls a block")
        found = Treatment(equivalent_of(site.layer))
        self._put_in_a_block(site, found, is_forced)
        needs_source = is_ours(site.layer) and not suits_any_shard(site.layer)
        neighbours = None
        if found.block is None or needs_source:
            neighbours = neighbours_of(site, self.graphs)
        if found.block is None:
            self._make_a_kernel(site, found)
            self._rebuild(site, found, neighbours)
        if needs_source and neighbours:
            for method, source in neighbours.sources.items():
                if not obstacle_to_patching(site.owner, method):
                    sources = {**self._request(site.owner, method).sources, (site.name,): source}
                    self._ask(site.owner, method, sources=sources)
        if not (found.block or found.is_kernel or found.rebuilt_for):
            found.no_gain = found.no_gain or _reason_for_no_gain(site, found)
        return found

    def _put_in_a_block(self, site: Site, found: Treatment, is_forced: bool) -> None:
        """In its own module, or in the parent if only that has the whole MLP, as in BERT."""
        options = []
        for module, path in _holders(site):
            methods = _methods_around(site, module, path)
            blocks = {each: self._block_in(module, each, path, found) for each in methods}
            blocks = {
                m: b if b and _saves(b, module, site, is_forced) else None
                for m, b in blocks.items()
            }
            options.append((module, path, blocks))
            if is_whole := any(block and block.last for block in blocks.values()):
                break
        chosen = options[-1 if is_whole else 0][0]
        for module, path, blocks in options:
            for method, block in blocks.items():
                places = dict(self._request(module, method).blocks)
                places.pop(path, None)
                if block and module is chosen:
                    places[path], found.block, found.module = block.recompute, block, module
                found.is_new |= self._ask(module, method, blocks=places)

    def _block_in(
        self, module: nn.Module, method: str, path: Path, found: Treatment
    ) -> BlockStage | None:
        """The block at this path, if the method is only an MLP. Otherwise it notes why not."""
        if obstacle := obstacle_to_patching(module, method):
            found.no_block = found.no_block or obstacle
            return None
        places = dict(self._request(module, method).blocks)
        places[path] = places.get(path, False) if self.recompute is None else self.recompute
        device = placement([module]).device.type
        reading = parsing.read(module, code_of(module, method), places, device, code_of)
        refusal = reading.refusal
        if not reading.is_safe_from_hooks({each: find(module, each) for each in reading.paths}):
            refusal = refusal or "a hook could change a value that it reads"
        if refusal:
            name = f"{type(module).__name__}.{method}"
            found.no_block = found.no_block or f"{name} is no plain MLP: {refusal}"
            return None
        return next((each for each in reading.blocks if each.place == path), None)

    def _make_a_kernel(self, site: Site, found: Treatment) -> None:
        """An activation of several operators becomes one, wherever it is called."""
        layer = site.layer
        if not (isinstance(layer, nn.Module) and found.equivalent) or isinstance(layer, Fused):
            return
        if type(layer).__module__.startswith("torch."):  # Tools find those by their type.
            return
        if site.traits.inplace or operators_in(layer) < 2 or obstacle_to_patching(layer, "forward"):
            return
        if find_roles(self.model, [site], self.graphs)[site].input_is_overwritten:
            found.no_gain = OVERWRITTEN
        else:
            found.is_kernel = True
            found.is_new |= self._ask(layer, "forward", is_kernel=True)

    def _rebuild(self, site: Site, found: Treatment, neighbours: Neighbours | None) -> None:
        if neighbours is None or neighbours.reader is None or found.no_gain:
            return
        module, method, path, name = neighbours.reader
        if obstacle_to_patching(module, method) or not (found.is_kernel or _is_seen(site.layer)):
            return
        # Under a function mode PyTorch's encoder leaves its fast path, which zeroes padding.
        if not any(isinstance(each, nn.TransformerEncoder) for each in module.modules()):
            found.rebuilt_for = name
            rebuilt = tuple(sorted({*self._request(module, method).rebuilt, path}))
            found.is_new |= self._ask(module, method, rebuilt=rebuilt)


def _saves(block: BlockStage, module: nn.Module, site: Site, is_forced: bool) -> bool:
    """Whether the block is worth making."""
    recomputes = bool(block.recompute and block.first and block.last)
    if block.is_convolutional:
        ours = block.equivalent.ours if isinstance(block.equivalent, Known) else site.layer
        dropout = find(module, block.dropout) if isinstance(block.dropout, tuple) else block.dropout
        if not suit_any_axis(find(module, block.first), ours, dropout, find(module, block.last)):
            return False
    if block.equivalent is None and not is_fusable(site.layer):
        return recomputes and can_replay(site.layer)
    if block.up or block.packed:
        return True
    rate = find(module, block.dropout).p if isinstance(block.dropout, tuple) else block.dropout
    return bool(
        block.last and (is_forced or recomputes or rate or not _keeps_its_output(site.layer))
    )


def _is_seen(layer: Any) -> bool:
    """Whether `Rebuilding` learns how its output was made: by a kernel or a known function."""
    if isinstance(layer, Fused) or (is_fusable(layer) and not _keeps_its_output(layer)):
        return True
    formula = formula_of(layer)
    return formula is not None and formula.name in _REBUILT and operators_in(layer) == 1


def _holders(site: Site) -> Iterator[tuple[nn.Module, Path]]:
    """Its owner and that one's parent, each with the site's path. A list has no code to patch."""
    path: Path = (site.name,)
    yield site.owner, path
    for depth in reversed(range(1, len(site.lineage))):
        path = (site.lineage[depth][0], *path)
        if not isinstance(parent := site.lineage[depth - 1][1], nn.ModuleList):
            yield parent, path
            return


def _methods_around(site: Site, module: nn.Module, path: Path) -> list[str]:
    """Those that may be the site's MLP."""
    if site.inline and module is site.owner:
        return [str(method_with_calls(module))]
    methods = methods_using(module, path[0])
    return list(dict.fromkeys([*methods, "forward"]))


def _keeps_its_output(layer: Any) -> bool:
    formula = formula_of(layer)
    return formula is not None and formula.name in _KEEP_THEIR_OUTPUT


def _reason_for_no_gain(site: Site, found: Treatment) -> str:
    if isinstance(site.layer, Fused):
        return "it is fused already"
    if found.equivalent is None and not is_fusable(site.layer):
        return "no kernel computes it" + _refusal(site.layer)
    if obstacle := obstacle_to_patching(site.owner, "forward"):
        return obstacle
    if _keeps_its_output(site.layer):
        return "it keeps only its output, so fusing would save nothing here"
    return "it is in no plain MLP, and nothing was seen to keep its output for backward"


def _refusal(layer: object) -> str:
    try:
        is_in_place = isinstance(layer, nn.Module) and examine(layer).inplace
        return ", as it works in place" if is_in_place else ""
    except CannotFuse as refusal:
        return f", as {refusal.reason}"
