"""LoRA and a residual curve under transformers' Trainer: `python examples/lora_with_curve.py`."""

from pydoc_data.topics import topics

import peft
import torch
import transformers

import fourier_act as fa


class ClipEachGroup(transformers.TrainerCallback):
    """Trainer clips by the norm of all gradients together, which is mostly the curve's."""

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        for group in optimizer.param_groups:
            torch.nn.utils.clip_grad_norm_(group["params"], 1.0)


def fine_tune(model, dataset, **arguments):
    fa.patch(model, "fourier", residual=True)
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model = fa.add_to_adapter(peft.get_peft_model(model, config))

    curve = fa.activation_parameters(model)
    adapters = [p for p in model.parameters() if p.requires_grad and p not in set(curve)]
    groups = [{"params": adapters, "lr": 3e-4}, {"params": curve, "lr": 1e-3}]
    trainer = transformers.Trainer(
        model,
        # It then clips nothing. With 0, it might also leave float16's gradients scaled.
        transformers.TrainingArguments(max_grad_norm=float("inf"), **arguments),
        train_dataset=dataset,
        optimizers=(torch.optim.AdamW(groups, weight_decay=0), None),
        callbacks=[ClipEachGroup()],
    )
    trainer.train()
    trainer.save_model()
    return model


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = transformers.AutoTokenizer.from_pretrained(name)(topics["specialnames"]).input_ids
    passages = [words[start : start + 64] for start in range(0, 20 * 64, 64)]
    fine_tune(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        [{"input_ids": each, "labels": each} for each in passages],
        output_dir="adapter",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        logging_steps=1,
    )
