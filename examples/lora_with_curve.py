"""LoRA and a residual curve under TRL's SFTTrainer: `python examples/lora_with_curve.py`."""

from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

import fourier_act as fa


def fine_tune(model, tokenizer, dataset, **arguments):
    fa.patch(model, "fourier", residual=True)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**arguments),
        train_dataset=dataset,
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    return trainer.model


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    fine_tune(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
        datasets.Dataset.from_dict({"text": topics["specialnames"].split("\n\n")[:40]}),
        output_dir="adapter",
        learning_rate=3e-4,
        per_device_train_batch_size=2,
        max_length=64,
        num_train_epochs=1,
        logging_steps=1,
        bf16=torch.cuda.is_available(),
    )
