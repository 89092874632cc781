"""A model of everything, for tools that take seconds for each graph."""

import re
from pathlib import Path

import torch
from torch import nn

import fourier_act as fa
from support.cases import pick


class Everything(nn.Module):
    """Each name's module, then other settings, functions, gates and blocks. Outputs are stacked."""

    width = 4
    functions = 5

    def __init__(self, dropout=0.0):
        super().__init__()
        width, curve = self.width, fa.FourierActivation(omega=0.7)
        parts = {
            name: fa.get_activation(name, width) for name in sorted(fa.ELEMENTWISE_ACTIVATIONS)
        }
        for name in sorted(fa.GLU_VARIANTS):
            parts[name] = fa.make_gated_ffn(name, width, 6, dropout=dropout)
        for case in pick(
            "fourier:K=2,learned_omega",
            "raf:scaled",
            "raf:version=C",
            "raf:version=D",
            "raf:B(7,8)",
            "softexp:mixed",
            "hexpo:a=1.5,b=0.5,c=0.7,d=3.0",
        ):
            parts[str(case).replace(".", "_")] = case.build(channels=width).train()
        parts["frozen"] = fa.FourierActivation.pretrained()
        parts["block"] = fa.FeedForward(width, 6, curve, dropout=dropout)
        parts["gated block"] = fa.GatedFFN(width, 6, curve, bias=True)
        self.parts = nn.ModuleDict(parts)
        self.curve = curve
        self.slopes = nn.Parameter(torch.rand(width))
        self.calls = len(parts) + self.functions + (len(fa.GLU_VARIANTS) if dropout else 0)

    def forward(self, x):
        functional = fa.functional
        outputs = [part(x) for part in self.parts.values()]
        outputs += [
            functional.fourier(x, self.curve.coefficients, 1.5),
            functional.mpelu(x, self.slopes, 0.5),
            functional.celu(x, 0.3),
            functional.gated(x, x + 1, "pelu"),
            functional.gated(x, x, self.curve),
        ]
        return torch.stack(outputs)


def results(function, x, model, seed=1):
    """The output, then the gradients of the input and of the model's parameters."""
    if seed is not None:
        torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    output = function(x)
    upstream = torch.linspace(-1, 2, output.numel(), device=x.device).view(output.shape)
    return [output, *torch.autograd.grad(output, [x, *model.parameters()], upstream)]


def run_page(page, only=None, without=None):
    """The Python examples of a docs page's introduction, and of its sections by their headings."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    introduction, *sections = re.split(r"^## ", text, flags=re.MULTILINE)
    headings = {section.partition("\n")[0]: section for section in sections}
    chosen = [headings[only]] if only else [v for k, v in headings.items() if k != without]
    assert "```python" in "".join(chosen if only else [introduction, *chosen])
    examples = re.findall(r"```python\n(.*?)```", "".join([introduction, *chosen]), re.DOTALL)
    exec("\n".join(examples), {"__name__": "example"})
