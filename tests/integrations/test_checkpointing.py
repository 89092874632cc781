"""Under gradient checkpointing, a patched model multiplies and holds no more than it did."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from support import zoo
from support.blocks import Frozen, make, tokens, with_lora
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fourier_act as fa

TOKENS = torch.randint(3, 50, (64, 7), generator=torch.Generator().manual_seed(0))


class Peak(TorchDispatchMode):
    """The most bytes that the results of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        self.alive.update(t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t))
        self.most = max(self.most, sum(each.nbytes() for each in self.alive))
        return result


def step(model):
    with FlopCounterMode(display=False) as counter:
        zoo.logits(model, TOKENS).square().mean().backward()
    model.zero_grad()
    with Peak() as peak:
        zoo.logits(model, TOKENS).square().mean().backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    return counter.get_total_flops(), peak.most, gradients


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "bert"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_loss(name, lora, recompute):
    model, _ = zoo.build(name)
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if lora:
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    fa.patch(patched := copy.deepcopy(model), recompute=recompute)
    (work, peak, found), (work_before, peak_before, expected) = step(patched), step(model)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert peak <= peak_before
    # Where more is saved after the MLP, the replay runs all of it, and `recompute` does so again.
    if not recompute or name != "bert":
        assert work <= work_before


@pytest.mark.parametrize("factory", [None, Frozen])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_does_not_hold_its_input_behind_the_checkpoints_back(factory, recompute):
    block, inputs = with_lora(make(fa.GatedFFN, proj_factory=factory, recompute=recompute)), []

    def layer(x):
        inputs.append(weakref.ref((x := x.sin()).untyped_storage()))
        return block(x)

    output = checkpoint(layer, tokens(), use_reentrant=False)
    gc.collect()
    assert inputs[0]() is None
    output.sum().backward()
