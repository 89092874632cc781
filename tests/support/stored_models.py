"""The models in data/models-0.2. Release 0.2 wrote that folder, by running this file.

Never write it again: it stands for what users have kept.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fourier_act as fa

X = torch.linspace(-3, 3, 48).view(3, 4, 4).flip(1)
TOKENS = torch.arange(3, 17).view(2, 7)


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.fc1, self.up, self.fc2 = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.act = act or nn.GELU()

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Gated(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)) * self.up(x))


class Packed(Mlp):
    def __init__(self):
        super().__init__(nn.SiLU())
        self.both = nn.Linear(4, 12)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.fc2(self.act(gate.clamp(max=1.0)) * up)


class Functional(Mlp):
    def forward(self, x):
        return self.fc2(F.leaky_relu(self.fc1(x), 0.2)) + x


class WritesItsFormula(Mlp):
    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x)).square())


class AmongOtherCode(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x))) if isinstance(x, torch.Tensor) or self else x


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, 4, 1) + 0.5)

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


def patched(model, *arguments, **options):
    fa.patch(model, *arguments, **options)
    return trained(model)


@torch.no_grad()
def trained(model):
    for parameter in fa.activation_parameters(model):
        parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def modules():
    names = sorted(fa.ELEMENTWISE_ACTIVATIONS)
    return {
        **{name: trained(fa.get_activation(name, 4)) for name in names},
        "residual": trained(fa.FourierActivation(base="gelu", learn_omega=True)),
        "omega": fa.FourierActivation(omega=1.5, channels=4),
        "residual omega": trained(fa.FourierActivation(omega=0.5, base=nn.Mish())),
        "frozen": fa.FourierActivation.pretrained(),
        "groups": trained(fa.get_activation("raf", 4, raf_groups=2)),
        "block": fa.FeedForward(4, 6, "fourier", dropout=0.1, recompute=True).eval(),
        "gated block": fa.GatedFFN(4, 6),
        "fuse": fa.fuse(Snake()),
        "traced": torch.fx.symbolic_trace(fa.FeedForward(4, 6, "raf")),
    }


def patched_models():
    from transformers.activations import ACT2FN

    sequence = nn.Sequential

    return {
        "plain": patched(Mlp()),
        "recompute": patched(Gated(nn.SiLU()), recompute=True),
        "packed": patched(Packed()),
        "written out": patched(WritesItsFormula()),
        "rebuilt": patched(AmongOtherCode()),
        "split": patched(sequence(sequence(nn.Linear(4, 6), nn.GELU()), nn.Linear(6, 4))),
        "convolutions": patched(sequence(nn.Conv1d(4, 6, 1), nn.GELU(), nn.Conv1d(6, 4, 1))),
        "known kernel": patched(sequence(ACT2FN["gelu_new"], nn.LayerNorm(4))),
        "traced kernel": patched(sequence(Snake(), nn.Conv1d(4, 4, 3))),
        "shared": patched(sequence(Mlp(), Gated()), "fourier"),
        "residual": patched(sequence(Mlp(), Gated(nn.SiLU())), "fourier", residual=True),
        "call": patched(Functional(), "raf"),
        "residual call": patched(Functional(), "fourier", residual=True),
        "residual formula": patched(WritesItsFormula(), "fourier", residual=True),
    }


def write_folders(folder):
    import peft
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=20)
    config.initializer_range = 0.3
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")

    def base():
        return transformers.LlamaForCausalLM.from_pretrained(folder / "base")

    models = {
        "residual": patched(base(), "fourier", residual=True, recompute=True),
        "channels": patched(base(), "fourier", residual=True, fourier_per_channel=True),
        "raf": patched(base(), "raf"),
    }
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(patched(base(), "fourier", residual=True), lora)
    models["adapter"] = trained(fa.add_to_adapter(adapted))
    for name, model in models.items():
        model.save_pretrained(folder / name)
    torch.save({name: m(TOKENS).logits for name, m in models.items()}, folder / "logits.pt")


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    folder.mkdir()
    for file, models in (("modules.pt", modules()), ("patched.pt", patched_models())):
        stored = {name: (each, each.state_dict(), each(X)) for name, each in models.items()}
        torch.save(stored, folder / file)
    curves = torch.load(folder / "modules.pt", weights_only=False)
    for name in ("fourier", "residual", "omega"):
        curves[name][0].save(folder / f"{name}.json")
    write_folders(folder)


if __name__ == "__main__":
    from support import stored_models  # under the name by which the tests import it

    stored_models.write(Path(sys.argv[1]))
