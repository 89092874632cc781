"""Pipelines and trainers bring a patched model back, with its curve shared."""

import pytest
import torch
import transformers
from support import zoo
from support.zoo import logits, patched
from torch.testing import assert_close

import fourier_act as fa

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TRAINING = {
    "max_steps": 3,
    "learning_rate": 0.02,
    "per_device_train_batch_size": 2,
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_steps": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "age",
    "report_to": [],
    "use_cpu": True,
    "disable_tqdm": True,
}


class FirstIsBest(transformers.TrainerCallback):
    """Keeps the curve that each step had."""

    def __init__(self):
        self.curves = []

    def on_evaluate(self, args, state, control, model, metrics, **others):
        (curve,) = fa.activation_parameters(model)
        self.curves.append(curve.detach().clone())
        metrics["eval_age"] = -state.global_step


def saved_with_a_tokenizer(folder, name):
    from tokenizers import Tokenizer, models, pre_tokenizers

    model, _ = patched(name)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0").save_pretrained(
        folder
    )
    model.save_pretrained(folder)
    return model


def assert_keeps_the_best_and_resumes(make_trainer, folder):
    trainer = make_trainer(first := FirstIsBest())
    trainer.train()
    assert not torch.equal(first.curves[0], first.curves[-1])
    assert_close(fa.activation_parameters(trainer.model), first.curves[:1], rtol=0, atol=0)
    make_trainer(resumed := FirstIsBest()).train(str(folder / "checkpoint-2"))
    assert_close(resumed.curves, first.curves[2:], rtol=0, atol=0.01)
    return trainer.model


def test_pipeline(tmp_path):
    model = saved_with_a_tokenizer(tmp_path, "llama")
    pipeline = transformers.pipeline("text-generation", str(tmp_path), device="cpu")
    assert len(fa.activation_parameters(pipeline.model)) == 1
    assert_close(logits(pipeline.model, zoo.TOKENS), logits(model, zoo.TOKENS))
    assert pipeline("3 4", max_new_tokens=2)


def test_transformers_trainer(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in zoo.TOKENS]

    def make_trainer(callback):
        settings = transformers.TrainingArguments(output_dir=str(tmp_path), **TRAINING)
        data = {"train_dataset": rows, "eval_dataset": rows}
        return transformers.Trainer(patched("llama")[0], settings, **data, callbacks=[callback])

    assert_keeps_the_best_and_resumes(make_trainer, tmp_path)


def test_sentence_transformers(tmp_path):
    st, datasets = (pytest.importorskip(name) for name in ("sentence_transformers", "datasets"))
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    saved_with_a_tokenizer(tmp_path / "base", "bert")
    pairs = datasets.Dataset.from_dict({"anchor": ["3 4", "7 8"], "positive": ["5 6", "9 3"]})

    def make_trainer(callback):
        model = st.SentenceTransformer(str(tmp_path / "base"), device="cpu")
        settings = st.SentenceTransformerTrainingArguments(output_dir=str(tmp_path), **TRAINING)
        loss = MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(
            model, settings, pairs, pairs, loss, callbacks=[callback]
        )

    model = assert_keeps_the_best_and_resumes(make_trainer, tmp_path)
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    loaded = st.SentenceTransformer(str(tmp_path / "tuned"), device="cpu")
    assert len(fa.activation_parameters(loaded)) == 1
    assert_close(loaded.encode("3 4"), model.encode("3 4"))


def test_diffusers_does_not_save_what_it_would_load_wrongly(tmp_path):
    pytest.importorskip("diffusers")
    from support import census

    model, run = census.build("diffusers", "DiT")
    fa.patch(model)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_close(run(loaded), run(model), rtol=1e-4, atol=1e-4)
    for each in (model, loaded):
        fa.patch(each, "fourier")
    with pytest.raises(RuntimeError, match="state_dict"):
        model.save_pretrained(tmp_path)
    loaded.load_state_dict(zoo.as_if_trained(model).state_dict())
    assert_close(run(loaded), run(model))

    fa.patch(unet := census.build("diffusers", "UNet")[0], "mish")
    with pytest.raises(RuntimeError, match="state_dict"):
        unet.save_lora_adapter(tmp_path)
