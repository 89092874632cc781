"""Loads the model in this folder with only PyTorch and transformers.

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

The model is transformers' own class, with the Fourier activations that config.json lists under
"fourier_act". Where the fourier-act package is installed, it does the loading, onto its kernels.
That package wrote this file, which is the same in every folder.
"""

import copy
import functools
import importlib
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, PretrainedConfig
from transformers.models.auto import modeling_auto

Fields = dict[str, Any]

FILE, RECORD, WEIGHTS = "modeling_fourier_act.py", "fourier_act", "transformers_weights"
FROM_CONFIG = "_from_config"  # the method that an Auto class's from_config calls
AUTO_MAP = {"AutoConfig": "modeling_fourier_act.FourierActConfig"}
# A loader that would build stock activations stops at one of these fields, and prints its value.
LOCKS = (WEIGHTS, "attn_implementation", "experts_implementation")
ADVICE = (
    "load this with an Auto class and trust_remote_code=True, or pip install fourier-act and call "
    "fourier_act.register_with_transformers() first"
)
BASES = {
    "gelu": lambda x, beta: F.gelu(x),
    "gelu_tanh": lambda x, beta: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x, beta: x * torch.sigmoid(1.702 * x),
    "silu": lambda x, beta: F.silu(x),
    "swish": lambda x, beta: x * torch.sigmoid(beta * x),
    "relu": lambda x, beta: F.relu(x),
    "relu2": lambda x, beta: F.relu(x).square(),
}


def needs_library(what: str) -> ImportError:
    return ImportError(f"this model has {what}, so it needs: pip install fourier-act")


def checked(fields: Fields, key: str, kind: type, low: float = -math.inf, high: float = 1e9) -> Any:
    value = fields.get(key)
    if type(value) not in (kind, int if kind is float else kind) or not low < value <= high:  # type: ignore[operator]
        raise ValueError(f"config.json gives an activation a wrong {key}: {value!r:.80}")
    return value


class Base(nn.Module):
    """A fixed activation, under a series."""

    def __init__(self, recipe: Fields) -> None:
        super().__init__()
        name, arguments = recipe["name"], dict(recipe.get("arguments", {}))
        if name == "gelu":
            names = {"none": "gelu", "tanh": "gelu_tanh"}
            name = names.get(arguments.pop("approximate", "none"))
        if name not in BASES or arguments.keys() != ({"beta"} if name == "swish" else set()):
            raise needs_library(f"a curve on {recipe['name']!r:.80}")
        self.name, self.beta = name, checked(arguments, "beta", float) if arguments else None

    def forward(self, x: Tensor) -> Any:
        return BASES[self.name](x, self.beta)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return str(self.name)


class Curve(nn.Module):
    """base(x) + a0 + the sum over k = 1..K of a_k cos(k omega x) + b_k sin(k omega x)."""

    def __init__(self, settings: Fields, base: nn.Module | None) -> None:
        super().__init__()
        self.base, self.table = base, "coefficients" if base is None else "residual_coefficients"
        self.harmonics = checked(settings, "harmonics", int, 0, 64)
        self.frequency = checked(settings, "omega", float, 0)
        self.learn_omega = checked(settings, "learn_omega", bool)
        rows = [] if settings.get("channels") is None else [checked(settings, "channels", int, 0)]
        self.axis = checked(settings, "axis", int) if rows else -1
        start = torch.tensor(settings["init"], dtype=torch.float32)
        start = start.expand(*rows, 2 * self.harmonics + 1).clone()
        if checked(settings, "trainable", bool):
            self.register_parameter(self.table, nn.Parameter(start))
        else:
            self.register_buffer(self.table, start)
        if self.learn_omega:
            self.omega = nn.Parameter(torch.tensor([self.frequency], dtype=torch.float32))
        elif self.frequency != 1:  # A checkpoint has an entry for it.
            self.register_buffer("omega", torch.tensor([self.frequency], dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        columns = getattr(self, self.table).to(wide.dtype).unbind(-1)
        angle = wide.movedim(self.axis, -1) * (self.omega if self.learn_omega else self.frequency)
        y: Tensor = columns[0]
        for k in range(1, self.harmonics + 1):
            y = y + columns[k] * (k * angle).cos() + columns[self.harmonics + k] * (k * angle).sin()
        y = y.movedim(-1, self.axis)
        return (y if self.base is None else y + self.base(wide)).to(x.dtype)

    def _save_to_state_dict(self, state: Fields, prefix: str, keep_vars: bool) -> None:
        """Each place gets its own entries, since safetensors refuses aliases."""
        for name, value in tensors_of(self).items():
            state[prefix + name] = value if keep_vars else value.detach().clone()
        if not (keep_vars or self.learn_omega or self.frequency == 1):
            state[prefix + "omega"] = torch.tensor([self.frequency], dtype=torch.float64)


def tensors_of(curve: nn.Module) -> dict[str, Tensor]:
    return dict(curve.named_parameters(recurse=False)) | dict(curve.named_buffers(recurse=False))


def build(recipe: Fields, stock: Any) -> Curve:
    """`stock` is what the model's class builds in that place."""
    if recipe["name"] not in ("fourier", "residual"):
        raise needs_library(f"the activation {recipe['name']!r:.80}")
    if recipe["name"] == "fourier":
        return Curve(recipe["arguments"], None)
    is_stock = isinstance(stock, nn.Module) and recipe["base"].get("repr") == repr(stock)
    return Curve(recipe["arguments"], stock if is_stock else Base(recipe["base"]))


def install(model: Any) -> None:
    """The model may have another head than was saved, so the record gets this one's paths."""
    record, owners = getattr(model.config, RECORD), dict(model.named_modules())
    old, new = f"{record['base_model_prefix']}.", f"{model.base_model_prefix}."
    kinds: dict[str, bool] = {}  # of places, whatever their layer: whether the model has one
    for recipe in record["activations"]:
        paths, recipe["at"] = recipe["at"], []
        for saved in paths:
            spellings = saved, saved.removeprefix(old), new + saved
            found = [path for path in spellings if path.rpartition(".")[0] in owners][:1]
            kind = re.sub(r"\d+", "*", saved)
            kinds[kind] = kinds.get(kind, False) or bool(found)
            for outer, _, name in (path.rpartition(".") for path in found):
                stock = None if name.startswith("_") else getattr(owners[outer], name, None)
                if not callable(stock):
                    raise needs_library(f"a curve inside the code of {outer}")
                setattr(owners[outer], name, build(recipe, stock))
            recipe["at"] += found
    is_as_saved = type(model).__name__ in (model.config.architectures or ())
    if not (all if is_as_saved else any)(kinds.values()):
        raise ValueError(
            f"{type(model).__name__} has no {min(kinds, key=kinds.__getitem__)}, where a curve "
            "was saved. Load it with the release of transformers that config.json names"
        )
    record["activations"] = [recipe for recipe in record["activations"] if recipe["at"]]
    record["base_model_prefix"] = model.base_model_prefix


def refuse_training(gradient: Tensor) -> None:
    raise RuntimeError(
        "this model's shared curve has a copy on each device, and they would train apart. Load it "
        "on one device, or save it after fourier_act.patch(model, 'fourier', share=False)"
    )


def tie(model: Any, missing: Any = ()) -> Any:
    """transformers fills each place apart. Those of one series then get the same tensors."""
    shared: dict[tuple[Any, str], list[nn.Module]] = {}
    for recipe in getattr(model.config, RECORD)["activations"]:
        for path in recipe["at"]:
            for key in tensors_of(curve := model.get_submodule(path)):
                if f"{path}.{key}" in missing:
                    raise ValueError(f"the checkpoint lacks {path}.{key}")
                shared.setdefault((recipe.get("series", recipe["at"][0]), key), []).append(curve)
    for (_, key), curves in shared.items():
        tensors = [getattr(curve, key) for curve in curves]
        is_offloaded = tensors[0].is_meta and hasattr(curves[0], "_hf_hook")
        if len({each.device for each in tensors}) == 1 and not is_offloaded:
            for curve in curves:
                setattr(curve, key, tensors[0])
        elif len(tensors) > 1 and tensors[0].requires_grad:
            for each in tensors:
                each.register_hook(refuse_training)
    return model


def set_locks(fields: Fields, locked: bool) -> Fields:
    """In a config's dict, and in those of the model's towers."""
    for inner in fields.values():
        if isinstance(inner, dict):
            set_locks(inner, locked)
    if RECORD in fields:
        marker = f"{RECORD}:{fields[RECORD]['activations'][0]['name']}"
        for path, value in fields[RECORD]["replaced"].items():
            *outer, name = path.split(".")
            owner = functools.reduce(dict.__getitem__, outer, fields)
            owner[name] = AUTO_MAP if name == "auto_map" else marker if locked else value
        for name in LOCKS:
            fields.pop(name, None)
        fields.update(dict.fromkeys(LOCKS if locked else [WEIGHTS], f"{marker} ({ADVICE})"))
    return fields


def unlocked(config: Any) -> Any:
    """An Auto class may have picked a tower's config, which is of a stock class."""
    own = blank(getattr(config, "stock_class", type(config)))
    vars(own).update(copy.deepcopy(vars(config)))
    vars(own).pop(WEIGHTS, None)
    return own


def loader(stock: Any) -> Any:
    """Stands for a model class in the Auto classes. What it builds is of that class itself."""

    def construct(_: type, config: Any, *arguments: Any, **options: Any) -> Any:
        install(model := stock(unlocked(config), *arguments, **options))
        return model

    def from_config(cls: Any, /, config: Any, **options: Any) -> Any:
        return tie(getattr(stock, FROM_CONFIG).__func__(cls, config, **options))

    def from_pretrained(
        cls: Any, /, path: Any, *arguments: Any, config: Any, **options: Any
    ) -> Any:
        changed = {**options, "config": unlocked(config), "output_loading_info": True}
        model, info = stock.from_pretrained.__func__(cls, path, *arguments, **changed)
        reshaped = [each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]]
        tie(model, {*info["missing_keys"], *reshaped})
        return (model, info) if options.get("output_loading_info") else model

    members: Fields = {"__new__": construct, "__module__": stock.__module__}
    members[FROM_CONFIG] = classmethod(from_config)
    members["from_pretrained"] = classmethod(from_pretrained)
    return type(stock.__name__, (stock,), members)


@functools.cache
def config_class(stock: Any) -> Any:
    """It has the stock name and model type, by which transformers and PEFT look much up."""

    def to_json_file(self: Any, json_file_path: Any, use_diff: bool = True) -> None:
        fields = json.loads(self.to_json_string(use_diff))
        fields[RECORD]["replaced"].setdefault("auto_map", {})
        text = json.dumps(set_locks(fields, True), indent=2, sort_keys=True)
        Path(json_file_path).with_name(FILE).write_bytes(Path(__file__).read_bytes())
        Path(json_file_path).write_text(text + "\n", encoding="utf-8")

    members = {
        "to_json_file": to_json_file,
        "__reduce__": lambda self: (blank, (stock,), vars(self)),
    }
    kind: Any = type(stock.__name__, (stock,), members)
    kind.__init__, kind.stock_class = stock.__init__, stock
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_MAPPING") and stock in mapping:
            found = mapping[stock]
            are_several = isinstance(found, tuple | list)
            loaders = tuple(map(loader, found)) if are_several else loader(found)
            mapping.register(kind, loaders, exist_ok=True)
    return kind


def blank(stock: Any) -> Any:
    return object.__new__(config_class(stock))


class FourierActConfig(PretrainedConfig):  # type: ignore[no-untyped-call]
    """The way in. It returns a config that leads the Auto classes to the loaders above."""

    @classmethod
    def from_pretrained(cls, path: Any, **options: Any) -> Any:  # type: ignore[override]
        fields, options = cls.get_config_dict(path, **options)
        stock: Any = CONFIG_MAPPING[fields["model_type"]]
        try:
            library = importlib.import_module("fourier_act")
            library.register_with_transformers()
        except (ImportError, AttributeError):
            return config_class(stock).from_dict(set_locks(fields, False), **options)
        return stock.from_dict(fields, **options)
