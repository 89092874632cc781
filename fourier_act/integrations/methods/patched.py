"""A patched method, and the subclass of its own class that a module gets for it.

The module keeps its submodules and parameters. Its pickle holds its own class and the requests.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from types import MethodType
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from fourier_act.contract import private
from fourier_act.fuser import original_of
from fourier_act.integrations.inspection.readers import Columns
from fourier_act.integrations.inspection.sites import placement
from fourier_act.integrations.inspection.tracing import Path
from fourier_act.integrations.inspection.traits import operators_in
from fourier_act.integrations.methods import parsing, rewriting
from fourier_act.integrations.methods.equivalents import equivalent_of
from fourier_act.integrations.methods.reading import ABSENT, find
from fourier_act.integrations.methods.rebuilding import Rebuilding
from fourier_act.integrations.methods.stages import Reading
from fourier_act.modules.layers import is_ordinary
from fourier_act.modules.parallel import on_columns_of
from fourier_act.modules.parameters import is_ours
from fourier_act.modules.twins import own_class, twin_of
from fourier_act.ops.distributed.local_shards import distributed_weight

PATCHES = "_patched_methods"  # the attribute in which a module holds them, by name
# Up to this many elements of input, the method's own code is the fastest in inference, and
# rebuilding costs more time than the memory is worth.
FEW_IN_INFERENCE, FEW_TO_REBUILD = 8192, 4096
# Where accelerate keeps the forward that its hook calls.
_UNDER_A_HOOK = "_old_forward"
_MOST_READINGS = 4


@dataclass
class Request:
    """What `patch` asks of a method, by paths from its module. Pickles hold these fields."""

    # The activations that are to run in blocks, and whether each block keeps only its input.
    blocks: dict[Path, bool] = field(default_factory=dict)
    rebuilt: tuple[Path, ...] = ()  # the activations whose output is to be rebuilt in backward
    # The projection before each curve that has to know when it gets only one rank's columns.
    sources: dict[Path, Columns] = field(default_factory=dict)
    # If submodules have replaced function calls in the method, the names of all of those calls.
    calls: tuple[str, ...] = ()
    is_kernel: bool = False  # whether it is an activation's forward, to be run as one kernel


class PatchedMethod:
    """It holds no part of its module, so DataParallel's replicas can share it."""

    def __init__(self, name: str, request: Request) -> None:
        self.name, self.request = name, request
        self.is_prepared = False

    def __deepcopy__(self, copies: Any) -> "PatchedMethod":
        return self

    def prepare(self, module: nn.Module) -> None:
        """Reads the method in both modes, which torch.compile could not do later."""
        request, name = self.request, self.name
        signature = inspect.signature(getattr(own_class(type(module)), name))
        self.defaults = {n: each.default for n, each in list(signature.parameters.items())[1:]}
        self.equivalent = equivalent_of(module) if request.is_kernel else None
        self.rewritings = rewriting.rewritings(module, name) if request.calls else []
        self.readings: list[Reading] = []
        self.is_prepared = True
        if not request.blocks:
            return
        device = placement([module]).device.type
        reading = self._read(module, self.code(module), device)
        if request.calls or any(path[-1:] == ("training",) for path, *_ in reading.facts.probes):
            twin = twin_of(module, keeps_patches=True).train(not module.training)
            self._read(twin, self.code(twin), device)
        steps = [block.activation for block in reading.blocks]
        layers = [find(module, each) if isinstance(each, tuple) else each for each in steps]
        self.is_fast_as_it_is = all(operators_in(each) < 2 for each in layers)

    def code(self, module: nn.Module) -> Any:
        """The function that says what the method does."""
        if not self.request.calls:
            return getattr(own_class(type(module)), self.name)
        for each in self.rewritings:
            if each.assumptions.hold(module):
                return each.forward
        again = [] if is_dynamo_compiling() else rewriting.rewritings(module, self.name)
        now = [each for each in again if each.assumptions.values_hold(module)]
        if not now or rewriting.names_of_calls(now[0]) != self.request.calls:
            raise self._changed_too_much(module)
        if self.rewritings:
            rewriting.follow_settings(module, self.rewritings[0], again[0])
        self.rewritings = again
        return now[0].forward

    def call(self, module: nn.Module, own: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_prepared:
            self.prepare(module)
        given = args if len(args) == 1 and not kwargs else self._sole_input(args, kwargs)
        x = given[0] if given else None
        if self.request.calls and not self._takes_none(module, given):
            own, args, kwargs = self.code(module), given, {}
        if private.transforming():
            return own(module, *args, **kwargs)
        if isinstance(x, Tensor):
            if self.equivalent is not None and is_ordinary(x) and not x.is_quantized:
                return self.equivalent.forward(module, own, x)
            if self.readings and not self._is_small_inference(module, x):
                reading, layers = self._reading(module, own, x)
                if reading is None:  # The compiler cannot read it again, but can checkpoint it.
                    if any(self.request.blocks.values()):
                        return checkpoint(own, module, x, use_reentrant=False)
                elif reading.stages and layers is not None and reading.is_safe_from_hooks(layers):
                    return reading.run(layers, x)
        if self._rebuilds(args):
            with Rebuilding():
                return _on_shards(module, self.request.sources, own, args, kwargs)
        return _on_shards(module, self.request.sources, own, args, kwargs)

    def _sole_input(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The first argument, if every other one has its default. Otherwise nothing."""
        names = list(self.defaults)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if not names or names[0] not in given or len(given) != len(args) + len(kwargs):
            return ()
        others = (given[n] is self.defaults.get(n, ABSENT) for n in given if n != names[0])
        return (given[names[0]],) if all(others) else ()

    def _takes_none(self, module: nn.Module, given: tuple[Any, ...]) -> bool:
        """Whether its own code serves this call, although some function calls are replaced."""
        if not given:
            raise RuntimeError(
                f"{type(module).__name__}.{self.name} takes only one input since fourier_act.patch "
                "replaced its activation functions: make those submodules, and patch again"
            )
        if given[0] is None and not rewriting.makes_no_call_for_none(module, self.name):
            raise self._changed_too_much(module)
        return given[0] is None

    def _read(self, module: nn.Module, code: Any, device: str) -> Reading:
        reading = parsing.read(module, code, self.request.blocks, device, code_of)
        self.readings = [reading, *self.readings[: _MOST_READINGS - 1]]
        return reading

    def _reading(self, module: nn.Module, code: Any, x: Tensor) -> tuple[Reading | None, Any]:
        """The one that holds now, and its layers. If none does, the method is read again."""
        for reading in self.readings:
            layers = reading.layers_if_it_holds(module, x) if reading.code is code else None
            if layers is not None:
                return reading, layers
        if is_dynamo_compiling():
            return None, None
        reading = self._read(module, code, x.device.type)
        return reading, reading.layers_if_it_holds(module, x)

    def _is_small_inference(self, module: nn.Module, x: Tensor) -> bool:
        """As in generating a token, where nothing is kept and our checks would cost the most."""
        if is_grad_enabled() or module.training or not self.is_fast_as_it_is:
            return False
        is_small = not is_dynamo_compiling() and type(x) is Tensor and x.numel() <= FEW_IN_INFERENCE
        # A checkpoint will run it again with gradients, and must then draw the same masks.
        return is_small and not private.may_be_in_a_function()

    def _rebuilds(self, args: Any) -> bool:
        is_asked = self.request.rebuilt or self.request.blocks
        if not (is_asked and is_grad_enabled()) or is_compiling():
            return False
        x = args[0] if args else None
        return not (isinstance(x, Tensor) and x.is_floating_point() and x.numel() <= FEW_TO_REBUILD)

    def _changed_too_much(self, module: nn.Module) -> RuntimeError:
        return RuntimeError(
            f"{type(module).__name__} no longer makes the calls of activation functions that "
            "fourier_act.patch replaced: make those functions submodules, and patch again"
        )


def code_of(module: nn.Module, name: str) -> Any:
    """The function that says what one of its methods does. None if the instance has its own."""
    if name != "forward" and name in module.__dict__:
        return None
    patched = module.__dict__.get(PATCHES, {}).get(name)
    if patched is None or not patched.request.calls:
        return getattr(own_class(type(module)), name, None)
    if not patched.is_prepared:
        patched.prepare(module)
    return patched.code(module)


def _on_shards(
    module: nn.Module, sources: dict[Path, Columns], code: Any, args: Any, kwargs: Any
) -> Any:
    """Calls the code. Under tensor parallelism, its curves are told which columns they get."""
    if not sources:
        return code(module, *args, **kwargs)
    hidden = []
    for path, (source, parts) in sources.items():
        with suppress(AttributeError):  # The layers have been changed since.
            projection, layer = find(module, source), find(module, path)
            if distributed_weight(projection) is not None and is_ours(layer):
                own = find(module, path[:-1]).__dict__
                hidden.append((own, path[-1], own.get(path[-1])))
                # An entry of the instance's own stands in front of the submodule.
                own[path[-1]] = functools.partial(on_columns_of, projection, layer, parts=parts)
    try:
        return code(module, *args, **kwargs)
    finally:
        for own, name, before in hidden:
            del own[name]
            if before is not None:
                own[name] = before


def _method(base: type, name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        patches, own = self.__dict__.get(PATCHES), getattr(base, name)
        if not patches or name not in patches:
            return own(self, *args, **kwargs)
        return patches[name].call(self, own, args, kwargs)

    # torch.compile limits the variants of each code object, so each class gets its own.
    method.__code__ = method.__code__.replace(co_name=f"patched_{name}")
    return functools.wraps(getattr(base, name))(method)


@functools.cache
def _subclass(base: Any, names: tuple[str, ...]) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        reduced = base.__reduce_ex__(self, 2)
        if type(self) is not made:
            return reduced
        requests = {name: asdict(request) for name, request in requests_of(self).items()}
        state = reduced[2]
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != PATCHES}
        return patched_module, (base, requests), state, *reduced[3:]

    def __setstate__(self: nn.Module, state: Any) -> None:
        base.__setstate__(self, state)
        _prepare(self)

    def __prepare_scriptable__(self: nn.Module) -> None:
        raise RuntimeError(
            f"TorchScript cannot compile the patched {base.__name__}: use torch.export, or call "
            "fourier_act.unpatch(model) first"
        )

    members = {
        **{name: _method(base, name) for name in names},
        "unfused_class": base,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__prepare_scriptable__": __prepare_scriptable__,
        # Libraries choose what to shard, checkpoint or trace by these two names of a class.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    made: type[nn.Module] = type(base)(base.__name__, (base,), members)
    return made


def patched_module(base: Any, requests: dict[str, dict[str, Any]]) -> nn.Module:
    """An empty module of this class with these requests, for a pickle to fill."""
    module = object.__new__(_subclass(base, tuple(sorted(requests))))
    vars(module)[PATCHES] = {n: PatchedMethod(n, Request(**each)) for n, each in requests.items()}
    return module


patched_module.__module__ = "fourier_act.stored"  # the one name of ours that such a pickle has


def requests_of(module: nn.Module) -> dict[str, Request]:
    return {name: each.request for name, each in vars(module).get(PATCHES, {}).items()}


def set_requests(module: nn.Module, requests: dict[str, Request]) -> None:
    """With none that asks for anything, the module is of its own class again."""
    module = original_of(module)
    base: Any = own_class(type(module))
    before = type(module).forward
    patches = {n: PatchedMethod(n, each) for n, each in requests.items() if each != Request()}
    vars(module)[PATCHES] = patches
    if not patches:
        del vars(module)[PATCHES]
    if not _is_covered(module):
        module.__class__ = _subclass(base, tuple(sorted(patches))) if patches else base
    for name in ("forward", _UNDER_A_HOOK):
        if _is_bound(module, name, before):
            vars(module)[name] = MethodType(type(module).forward, module)
    _prepare(module)


def is_whole(module: nn.Module) -> bool:
    """False while a cycle is being unpickled or copied, and a submodule is still empty."""
    try:
        return bool(list(module.modules()))
    except AttributeError:
        return False


def _prepare(module: nn.Module) -> None:
    """Otherwise each method's first call does it."""
    for patched in vars(module).get(PATCHES, {}).values() if is_whole(module) else ():
        patched.prepare(module)


def _is_bound(module: nn.Module, name: str, function: Any) -> bool:
    method = vars(module).get(name)
    return isinstance(method, MethodType) and (method.__func__, method.__self__) == (
        function,
        module,
    )


def _is_covered(module: nn.Module) -> bool:
    """Whether FSDP or a parametrization has put a class on top of ours, which has to stay."""
    return hasattr(type(module), "unfused_class") and "unfused_class" not in vars(type(module))


def obstacle_to_patching(module: nn.Module, method: str) -> str:
    kind, function = own_class(type(module)), getattr(type(module), method)
    names = (method, _UNDER_A_HOOK) if method == "forward" else ()
    if method in vars(module) and not any(_is_bound(module, name, function) for name in names):
        return f"another library has replaced the {method} of its module"
    if _is_covered(module) and method not in requests_of(module):
        return "another library has changed the class of its module since it was patched"
    own_copies = (
        getattr(kind, n) is not getattr(object, n) for n in ("__reduce__", "__reduce_ex__")
    )
    if hasattr(kind, "__deepcopy__") or any(own_copies):
        return "its module has its own way of being copied"
    return ""
