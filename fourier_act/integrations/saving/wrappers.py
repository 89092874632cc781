"""Every method of another library that is wrapped, and why.

Those libraries have no hook around saving, loading or adding an adapter, and a patched block does
not know the model that it is in. For a model or a folder without new activations, a wrapper calls
the method as it is.

Where a row is needed for nothing, a release without the method either has no such feature, or
meets the locks in a saved config and refuses it.
"""

from typing import Any

from torch import nn

from fourier_act.integrations.saving import peft_methods, pretrained, record
from fourier_act.integrations.saving.adapters import ADAPTERS
from fourier_act.integrations.saving.peft_methods import CONVERTING
from fourier_act.integrations.saving.places import new_activations
from fourier_act.integrations.saving.record import SAVING
from fourier_act.integrations.saving.wrapping import Wrapper, by_name
from fourier_act.modules.base import Activation


def _save_model(save: Any, model: Any, *args: Any, **options: Any) -> Any:
    """A transformers model that has adapters of its own saves only those."""
    with record.saving(model):
        return peft_methods.save(save, model, *args, **options)


def _start_trainer(start: Any, *args: Any, **options: Any) -> Any:
    model = by_name(start, *args, **options).get("model")
    if getattr(model, "is_quantized", False) and isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, Activation):
                module.to()  # Any conversion takes its 16-bit parameters to float32.
    return start(*args, **options)


def _refuse_diffusers(save: Any, model: Any, *args: Any, **options: Any) -> Any:
    if new_activations(model):
        raise RuntimeError(
            "diffusers would load this model without its new activations. Save "
            "model.state_dict() instead, and load it into a model that is patched in the same way"
        )
    return save(model, *args, **options)


_MODEL = "transformers.modeling_utils:PreTrainedModel"
_CONFIG = "transformers.configuration_utils:PretrainedConfig"
_PEFT_MODEL = "peft.peft_model:PeftModel"
_PEFT_CONFIG = "peft.config:PeftConfigMixin"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_LORA, _IA3 = "peft.tuners.lora.model:LoraModel", "peft.tuners.ia3.model:IA3Model"

# fmt: off
WRAPPERS = (
    Wrapper(f"{_MODEL}.from_pretrained", pretrained.load_model, None,
            "The class builds stock activations, and would split a shared curve."),
    Wrapper(f"{_MODEL}._from_config", pretrained.build_model, None,
            "The Auto classes' from_config ends here, and would build stock activations."),
    Wrapper(f"{_MODEL}.save_pretrained", _save_model, SAVING,
            "A config does not know which model is being saved."),
    Wrapper(f"{_CONFIG}.to_json_file", record.write_config, SAVING,
            "The file gets the record and the locks, and the config in memory gets neither."),
    Wrapper(f"{_MODEL}.load_adapter", peft_methods.load, None,
            "An adapter gets the curves that its folder holds, whatever config is given."),
    Wrapper("transformers.trainer:Trainer.__init__", _start_trainer, None,
            "For QLoRA, TRL has just cast all that trains to bfloat16, where small steps vanish."),
    Wrapper(f"{_PEFT_CONFIG}.to_dict", peft_methods.write_config, ADAPTERS,
            "PEFT writes only the fields that it knows."),
    Wrapper(f"{_PEFT_CONFIG}.from_peft_type", peft_methods.read_config, None,
            "Every config that PEFT reads passes here, and would be refused."),
    Wrapper(f"{_TUNER}.inject_adapter", peft_methods.inject, ADAPTERS,
            "PEFT freezes a curve, or gives each block a copy of its own."),
    Wrapper(f"{_PEFT_MODEL}.__init__", peft_methods.start, ADAPTERS,
            "The same, for prompts. It also builds on the meta device, where a curve is lost."),
    Wrapper(f"{_PEFT_MODEL}.add_adapter", peft_methods.add, ADAPTERS,
            "The same, for further prompts."),
    Wrapper(f"{_PEFT_MODEL}.disable_adapter", peft_methods.disable, None,
            "With a prompt, PEFT would leave the adapter's curve on."),
    Wrapper(f"{_PEFT_MODEL}.from_pretrained", peft_methods.load_first, ADAPTERS,
            "An adapter gets the curves that its folder holds, whatever config is given."),
    Wrapper(f"{_PEFT_MODEL}.load_adapter", peft_methods.load, ADAPTERS,
            "The same, for further adapters and for a Trainer that resumes."),
    Wrapper("peft.utils.hotswap:check_hotswap_configs_compatible", peft_methods.check_hotswap,
            ADAPTERS, "A hot swap takes only weights, and would run on other activations."),
    Wrapper(f"{_PEFT_MODEL}.save_pretrained", peft_methods.save, ADAPTERS,
            "The record has to say what the base model holds now."),
    Wrapper(f"{_TUNER}.merge_and_unload", peft_methods.merge, None,
            "PEFT overlooks a curve inside one of its layers, as a mixture's is."),
    Wrapper(f"{_TUNER}.unload", peft_methods.unload, None,
            "The same, and some releases would keep the adapter's curve."),
    Wrapper(f"{_LORA}.add_weighted_adapter", peft_methods.add_weighted, None,
            "PEFT refuses two adapters with curves, and drops the curve of one."),
    Wrapper(f"{_IA3}.add_weighted_adapter", peft_methods.add_weighted, None,
            "The same."),
    Wrapper(f"{_LORA}.subtract_mutated_init", peft_methods.convert, CONVERTING,
            "PEFT keeps only LoRA's matrices when it saves PiSSA or its like as plain LoRA."),
    Wrapper("diffusers.models.modeling_utils:ModelMixin.save_pretrained", _refuse_diffusers, None,
            "Its format has no place for a record."),
    Wrapper("diffusers.loaders.peft:PeftAdapterMixin.save_lora_adapter", _refuse_diffusers, None,
            "The same."),
)
# fmt: on
