"""The example's recipe under TRL's stock trainers: SFT, a resumed SFT, and then DPO."""

import math
import runpy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from support import zoo
from support.paths import ROOT
from torch.testing import assert_close

import fourier_act as fa

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SETTINGS = {
    "max_steps": 2,
    "learning_rate": 0.02,
    "logging_steps": 1,
    "save_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}
TEXTS = {"text": ["3 4 5 6 7", "8 9 10 11"]}
PAIRS = {"prompt": ["3 4", "8 9"], "chosen": [" 5 6", " 10"], "rejected": [" 12", " 13 14"]}


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = {"pad_token": "0", "eos_token": "2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)


def logits(model):
    return model.eval()(input_ids=zoo.TOKENS).logits


@pytest.fixture
def tuned(tmp_path, tokenizer):
    zoo.build("llama")[0].save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    fine_tune = runpy.run_path(str(ROOT / "examples/lora_with_curve.py"))["fine_tune"]
    texts = datasets.Dataset.from_dict(TEXTS)
    return fine_tune(base, tokenizer, texts, output_dir=str(tmp_path / "sft"), **SETTINGS)


def test_sft_trains_saves_and_resumes_the_curve(tmp_path, tokenizer, tuned):
    (curve,) = fa.activation_parameters(tuned)
    assert curve.all()
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "sft"))
    assert_close(logits(loaded), logits(tuned))

    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    fa.patch(base, "fourier", residual=True)
    resumed = trl.SFTTrainer(
        base,
        trl.SFTConfig(str(tmp_path / "resumed"), **SETTINGS),
        train_dataset=datasets.Dataset.from_dict(TEXTS),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    resumed.train(str(tmp_path / "sft" / "checkpoint-1"))
    assert_close(fa.activation_parameters(resumed.model), [curve])


def test_a_trainer_undoes_the_cast_of_a_quantised_models_curve(tmp_path):
    model = peft.get_peft_model(zoo.patched("llama", residual=True)[0], peft.LoraConfig())
    model.is_quantized, model.hf_quantizer = True, SimpleNamespace(is_trainable=True)
    model.hf_device_map = {"model": 0, "lm_head": 1}  # so that the trainer does not move it
    (curve,) = fa.activation_parameters(model)
    curve.data = curve.data.bfloat16()
    transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), **SETTINGS))
    assert curve.dtype == torch.float32


def test_qlora_trains_the_curve_in_float32(tmp_path, tokenizer, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")  # transformers 4 would leave it set
    zoo.build("llama")[0].save_pretrained(tmp_path)
    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=in_4_bits, device_map="cpu"
    )
    base.hf_device_map = {"": "cpu"}  # transformers 5 sets it only for several devices
    fa.patch(base, "fourier", residual=True)
    trainer = trl.SFTTrainer(
        base,
        trl.SFTConfig(str(tmp_path), **{**SETTINGS, "bf16": True}),
        train_dataset=datasets.Dataset.from_dict(TEXTS),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    trainer.train()
    (curve,) = fa.activation_parameters(trainer.model)
    assert curve.dtype == torch.float32
    assert (curve != curve.bfloat16()).any()


@pytest.mark.parametrize("from_disk", [False, True])
def test_dpo_after_sft_starts_at_its_reference(tmp_path, tokenizer, tuned, from_disk):
    load = peft.AutoPeftModelForCausalLM.from_pretrained
    model = load(str(tmp_path / "sft"), is_trainable=True) if from_disk else tuned
    before, start = logits(model), fa.activation_parameters(model)[0].detach().clone()
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(str(tmp_path / "dpo"), **SETTINGS),
        train_dataset=datasets.Dataset.from_dict(PAIRS),
        processing_class=tokenizer,
    )
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    (curve,) = fa.activation_parameters(model)
    assert (curve != start).all()
    trainer.save_model()
    assert_close(logits(load(str(tmp_path / "dpo"))), logits(model))
    model.set_adapter("ref")
    assert_close(logits(model), before)
