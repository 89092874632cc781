"""The folder of a transformers model or a PEFT adapter: its weights, and what its config adds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fourier_act.contract.arguments import checked_integer
from fourier_act.curves.curve import Base, Curve
from fourier_act.curves.limits import brief, parse_json, read_at_most

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
Recipes = list[dict[str, Any]]


def weight_files(folder: Path) -> list[Path]:
    """Those that its library would load."""
    names = [name for name in _WEIGHTS if (folder / name).is_file()]
    if not names:
        raise ValueError(f"it is a folder with none of {', '.join(_WEIGHTS)}")
    if len({name.startswith("adapter") for name in names}) > 1:
        raise ValueError("it holds both a model and an adapter: give the path of one weights file")
    if (found := folder / names[0]).suffix != ".json":
        return [found]
    shards = _fields(found).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_a_name, shards.values())):
        raise ValueError(f"{found.name} must name files of its folder, got {brief(shards)}")
    return [folder / name for name in dict.fromkeys(shards.values())]


def recipes_beside(weights: Path) -> Recipes:
    """The Fourier curves that the config records, if these weights are a saved model's."""
    if not weights.name.startswith(("model", "pytorch_model", "adapter_model")):
        return []
    is_an_adapter = weights.name.startswith("adapter")
    config = weights.with_name("adapter_config.json" if is_an_adapter else "config.json")
    try:
        recipes = _fields(config)["fourier_act"]["activations"]
        return [each for each in recipes if each["name"] in ("fourier", "residual")]
    except (OSError, KeyError, TypeError, ValueError):  # It is some other config, or there is none.
        return []


def as_recorded(recipes: Recipes, module: str, curve: Curve) -> Curve:
    """With the base and the axis, which the weights do not name."""
    path = f".{module}".replace(".base_layer", "")
    try:
        at = [each for each in recipes if any(path.endswith(f".{at}") for at in each["at"])]
        # transformers saves some models' weights under older names.
        found = [(each["arguments"]["axis"], _base(each.get("base"))) for each in at or recipes]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the config beside it has a damaged record ({error!r})") from error
    if not found or any(each != found[0] for each in found):
        return curve
    axis, base = found[0]
    return replace(curve, axis=checked_integer("axis", axis), base=curve.base and base)


def _base(recipe: dict[str, Any] | None) -> Base:
    if recipe is None or "arguments" not in recipe:
        return Base(str(recipe["class"]) if recipe else "", None)
    name, arguments = str(recipe["name"]), dict(recipe["arguments"])
    if name == "gelu" and arguments.pop("approximate", "none") == "tanh":
        name = "gelu_tanh"
    are_constants = all(type(each) in (int, float) for each in arguments.values())
    return Base(name, arguments if are_constants else None)


def _is_a_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _fields(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        fields = parse_json(read_at_most(file))
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return fields
