"""LoRA over a quantised base. It needs bitsandbytes or torchao, which the test extra leaves out."""

import peft
import pytest
import torch
import transformers
from support import zoo

import fourier_act as fa

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def quantisation(library):
    pytest.importorskip(library)
    if library == "bitsandbytes":
        return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    from torchao.quantization import Int8WeightOnlyConfig

    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_recompute_calls_the_base_again(tmp_path, library):
    options = {"quantization_config": quantisation(library), "dtype": torch.bfloat16}
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path, device_map="cpu", **options)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, lora).train()

    def step():
        kept, trained = [], [each for each in model.parameters() if each.requires_grad]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss = zoo.logits(model, zoo.TOKENS).float().square().mean()
        gradients = torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])
        return gradients, sum(each.numel() == zoo.TOKENS.numel() * 192 for each in kept)

    expected, kept_before = step()
    fa.patch(model, recompute=True)
    found, kept = step()
    assert kept == 0 < kept_before
    assert (found - expected).norm() < 0.02 * expected.norm()
