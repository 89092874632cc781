"""The activations that come from models, beside those models' own classes."""

import importlib

import pytest
import torch
from support import inputs
from support.cases import variant
from support.exact import check, run

import fourier_act as fa

ACTIVATIONS = "transformers.activations"
# For each name: a module, the class in it, and that class's arguments.
SOURCES = {
    "relu2": (ACTIVATIONS, "ReLUSquaredActivation", {}),
    "quick_gelu": (ACTIVATIONS, "QuickGELUActivation", {}),
    "hardsigmoid": ("timm.layers.activations", "HardSigmoid", {}),
    "snake": ("transformers.models.dac.modeling_dac", "Snake1d", {"hidden_dim": 4}),
    "snake_beta": (
        "transformers.models.qwen2_5_omni.modeling_qwen2_5_omni",
        "SnakeBeta",
        {"in_features": 4},
    ),
    "star_relu": ("timm.models.metaformer", "StarReLU", {}),
    "xielu": (ACTIVATIONS, "XIELUActivation", {"dtype": torch.float64}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_the_start_and_the_formula_are_the_models(name):
    home, class_name, arguments = SOURCES[name]
    pytest.importorskip(home.partition(".")[0])
    members = vars(importlib.import_module(home))
    kind = next(members[each] for each in members if each.endswith(class_name))
    theirs = kind(**arguments).double()
    ours = fa.get_activation(name, 4 if "snake" in name else None, axis=1, dtype=torch.float64)
    for key, parameter in theirs.named_parameters():
        torch.testing.assert_close(getattr(ours, key), parameter.flatten())
        parameter.data += inputs.normal(parameter.shape) / 4
    # In their shapes, such as DAC's (1, C, 1). xIELU also stores its two constants.
    assert not ours.load_state_dict(theirs.state_dict(), strict=name != "xielu").missing_keys

    x = 2 * inputs.normal((3, 4, 9), torch.float64)
    found, expected = (run(each, x, inputs.upstream(x.shape, x.dtype)) for each in (ours, theirs))
    expected = {key: value.view_as(found[key]) for key, value in expected.items()}
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_parameter_loads_from_a_shape_that_broadcasts_and_from_no_other(assign):
    snake, alpha = fa.Snake(4, axis=1), torch.rand(1, 4, 1)
    snake.load_state_dict(state := {"alpha": alpha}, assign=assign)
    assert torch.equal(snake.alpha, alpha[0, :, 0])
    assert state["alpha"] is alpha
    for shape in [(1, 2, 2), (1, 3, 1), ()]:
        with pytest.raises(RuntimeError, match="size mismatch"):
            snake.load_state_dict({"alpha": torch.ones(shape)}, assign=assign)


def test_xielu_far_out_with_a_small_square_term(kernels):
    """x^2 overflows here, and alpha_p's gradient does not."""
    case, x = variant("xielu", alpha_p=-9.0), torch.logspace(18, 21, 64, device=kernels.device)
    check(case, case.build(x.device, channels=len(x)), x, torch.ones_like(x))


def test_snakes_slope_stays_in_its_range_at_any_angle(kernels):
    x = torch.logspace(4, 38, 512, device=kernels.device)
    x = torch.cat([x, -x])
    slope = run(fa.Snake(alpha=3.0, device=x.device), x, torch.ones_like(x))["x"]
    assert (slope - 1).abs().max() <= 1.0001
