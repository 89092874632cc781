"""What all activation modules share."""

from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fourier_act.contract import private
from fourier_act.contract.arguments import check_dtype
from fourier_act.contract.op import COMPUTE_DTYPE, Op
from fourier_act.ops.distributed import local_part, ordinary_copy
from fourier_act.ops.router import activate

AnyActivation = TypeVar("AnyActivation", bound="Activation")

# A shared instance is visited once for each of its names. These tell a first visit from the others:
# the tensor that it last put in a state dict, and what the last load gave it, with its error list.
_saved: "WeakKeyDictionary[object, ref[Tensor]]" = WeakKeyDictionary()
_loaded: "WeakKeyDictionary[object, tuple[list[str], dict[str, Any]]]" = WeakKeyDictionary()


def refuse_torchscript(module: nn.Module) -> None:
    raise RuntimeError(f"TorchScript cannot compile {type(module).__name__}: use torch.export")


class Activation(private.KeepsFloat32):
    """An elementwise activation, whose parameters never drop below float32."""

    trainable = True
    _unfilled = False  # built on the meta device, and not loaded since
    _emptied = False  # built by a loader that moves each parameter there, as transformers 4 does

    @property
    def state_owner(self) -> object:
        """One hashable object for all the modules that share these parameters and buffers."""
        return self

    def is_one_functor(self) -> bool:
        """Whether there is a functor for `bind` to name."""
        return True

    def bind(self) -> tuple[Op, Tensor | None]:
        """The functor to run now, and its parameter table. Gates and blocks fuse through this."""
        raise NotImplementedError

    def bind_for(self, x: Tensor | None) -> tuple[Op, Tensor | None]:
        """`bind`, where the table depends on where the input is: its device, or its ranks."""
        return self.bind()

    def forward(self, x: Tensor = ..., inplace: bool = False) -> Tensor:  # type: ignore[assignment]
        """With no input it returns itself, so an instance can be a library's `act_layer`."""
        if x is ...:  # type: ignore[comparison-overlap]
            return self
        return self._activate(x)

    def _activate(self, x: Tensor) -> Tensor:
        """Apart from `forward`, which gates and blocks take for a sign that they may fuse."""
        op, table = self.bind()
        return activate(op, x, table, None, None)

    __prepare_scriptable__ = refuse_torchscript

    def reset_parameters(self) -> None:
        """Return to the starting curve."""

    def freeze(self: AnyActivation) -> AnyActivation:
        """A copy with no parameters. The curve stays in its state_dict, under the same keys."""
        frozen = ordinary_copy(self)
        for module in frozen.modules():  # a parametrization keeps its parameter in a submodule
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
            if isinstance(module, Activation):
                module.trainable = False
        return frozen

    def _add_state(
        self,
        name: str,
        shape: tuple[int, ...],
        trainable: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """An uninitialised parameter or, if it is not trainable, a buffer."""
        dtype = torch.get_default_dtype() if dtype is None else dtype
        check_dtype(dtype)
        state = torch.empty(shape, device=device, dtype=COMPUTE_DTYPE[dtype])
        if trainable:
            self.register_parameter(name, nn.Parameter(state))
        else:
            self.register_buffer(name, state)
        self._unfilled = getattr(self, name).is_meta
        self._emptied = self._unfilled and not state.is_meta

    def _state_names(self) -> list[str]:
        options = {"recurse": False, "remove_duplicate": False}
        names = [name for name, _ in self.named_parameters("", **options)]
        buffers = self.named_buffers("", **options)
        return names + [name for name, _ in buffers if private.is_persistent(self, name)]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Only the first name of a shared curve is the curve itself, and the others are copies.
        # safetensors refuses aliases, and a moving average would update them once for each name.
        owner = self.state_owner
        first = _saved[owner]() if owner in _saved else None
        again = first is not None and any(entry is first for entry in state.values())
        super()._save_to_state_dict(state, prefix, keep_vars)
        keys = [prefix + name for name in self._state_names() if prefix + name in state]
        if keep_vars or not keys:
            return
        if again:
            state.update({key: state[key].clone() for key in keys})
        else:
            _saved[owner] = ref(state[keys[0]])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        entries = {}
        for name in self._state_names():
            if isinstance(stored := state_dict.get(prefix + name), Tensor):
                # With assign=True the module would take on the dtype of a 16-bit checkpoint.
                if stored.dtype in (torch.float16, torch.bfloat16):
                    stored = state_dict[prefix + name] = stored.float()
                entries[name] = stored
        if self._is_one_curve(entries, prefix, rest[-1]):
            super()._load_from_state_dict(state_dict, prefix, *rest)
            # Such a loader also "loads" uninitialised memory, for what its checkpoint lacks.
            if entries and (prefix or not self._emptied):
                self._unfilled = False

    def _is_one_curve(self, entries: dict[str, Tensor], prefix: str, errors: list[str]) -> bool:
        """Whether this load has given the instance no other values, under another of its names."""
        owner = self.state_owner
        if owner not in _loaded or _loaded[owner][0] is not errors:
            _loaded[owner] = errors, {}
        for name, entry in entries.items():
            key, earlier = _loaded[owner][1].setdefault(
                name, (prefix + name, entry.detach().clone())
            )
            if not same_values(earlier, entry):
                errors.append(
                    f'"{key}" and "{prefix}{name}" differ, but belong to one shared activation. '
                    "Give each block its own, as patch(..., share=False) does."
                )
                return False
        return True

    @property
    def _is_hf_initialized(self) -> bool:
        return False

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        # transformers sets this after initialising a module, which for one that it does not know
        # is nothing: what the checkpoint lacks would stay uninitialised memory. It calls no method
        # of the module, so this is the only place where the module hears of it.
        tensors = [getattr(self, name) for name in self._state_names()]
        if done and self._unfilled and not any(tensor.is_meta for tensor in tensors):
            loaded = [(t, t.detach().clone()) for t in tensors if hasattr(t, "_is_hf_initialized")]
            self.reset_parameters()
            for tensor, values in loaded:
                tensor.detach().copy_(values)
            self._unfilled = False


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two entries of a checkpoint are equal. Of sharded ones, this rank's parts."""
    a, b = (local_part(each.detach()) for each in (a, b))
    if a.shape != b.shape or a.is_meta or b.is_meta:
        return a.shape == b.shape
    return torch.allclose(a, b.to(a), rtol=0, atol=0, equal_nan=True)


def parameter(module: nn.Module, name: str) -> Any:
    """getattr, without the failed look-up that costs it a microsecond before it finds one."""
    if not is_dynamo_compiling():
        try:
            return module.__getattr__(name)
        except AttributeError:  # It is parametrized or pruned.
            pass
    return getattr(module, name)


def check_shape(name: str, state: object, shape: tuple[int, ...]) -> None:
    """Anyone may assign a tensor of another size to a module, and a kernel would misread it."""
    if isinstance(state, Tensor) and state.shape != shape:  # a torch.fx proxy has no shape
        raise ValueError(f"{name} must have shape {shape}, got {tuple(state.shape)}")
