"""`plot_curves`: what it draws, and that it leaves the model as it was."""

import copy
import io
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib import rc_context
from support import zoo
from torch import nn

import fourier_act as fa
from fourier_act.catalogue import CATALOGUE
from fourier_act.modules.start import remember_start

LEARNABLE = [name for name, definition in CATALOGUE.items() if definition.learnable]


def panels(figure, row=0):
    return figure.subfigs[row].axes


def titles(figure):
    return [row.get_suptitle() for row in figure.subfigs]


def lines(axes, style="-"):
    """The x, and a row for each line of this style."""
    chosen = [line for line in axes.lines if line.get_linestyle() == style]
    return chosen[0].get_xdata(), np.array([line.get_ydata() for line in chosen])


def gelu(x):
    return F.gelu(torch.tensor(x)).numpy()


def nudged(model, by=0.05):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in fa.activation_parameters(model):
            parameter += by * torch.rand(parameter.shape, generator=generator)
    return model


def mean_and_deviation(axes, index=0):
    x, density = axes.lines[index].get_data()
    mean = np.average(x, weights=density)
    return mean, np.average((x - mean) ** 2, weights=density) ** 0.5


def test_a_shared_curve_is_drawn_once_beside_its_start_over_one_period():
    shared = fa.FourierActivation(1, 2.0, [0, 0, 1])
    model = nn.Sequential(*[fa.FeedForward(4, 8, shared) for _ in range(3)])
    shared.coefficients.data[1] = 0.5
    figure = fa.plot_curves(model)
    assert titles(figure) == ["FAct (K = 1, ω = 2): one activation, shared by 3 places"]
    curves, changes = panels(figure)
    x, (now,) = lines(curves)
    assert [x[0], x[-1]] == pytest.approx([-math.pi / 2, math.pi / 2])
    assert now == pytest.approx(np.sin(2 * x) + 0.5 * np.cos(2 * x))
    assert lines(curves, "--")[1][0] == pytest.approx(np.sin(2 * x))
    assert lines(changes)[1][0] == pytest.approx(0.5 * np.cos(2 * x))


def test_a_learned_omega_moves_the_curve_and_not_its_start():
    curve = fa.FourierActivation(1, 1.0, [0, 0, 1], learn_omega=True)
    curve.omega.data.fill_(-0.5)
    curves, _ = panels(fa.plot_curves(curve))
    x, (now,) = lines(curves)
    assert x[-1] == pytest.approx(2 * math.pi)
    assert now == pytest.approx(np.sin(-0.5 * x))
    assert lines(curves, "--")[1][0] == pytest.approx(np.sin(x))


def test_a_residual_curve_shows_what_it_adds_also_after_loading(tmp_path):
    fa.FourierActivation(1, 1.0, [0, 0, 2**-10], base="gelu").save(tmp_path / "curve.json")
    curves, changes = panels(fa.plot_curves(fa.FourierActivation.load(tmp_path / "curve.json")))
    x, (now,) = lines(curves)
    assert now == pytest.approx(gelu(x) + np.sin(x) / 1024)
    assert lines(changes)[1][0] == pytest.approx(np.sin(x) / 1024)
    assert max(changes.get_ylim()) < 0.002


def test_one_series_on_two_bases_has_a_row_for_each():
    first = fa.FourierActivation(1, 1.0, base="gelu")
    figure = fa.plot_curves(nn.Sequential(first, first.on(nn.ReLU(True)), first.on("gelu")))
    assert titles(figure) == [
        "GELU + series (K = 1, ω = 1): one activation, shared by 2 places",
        "ReLU + series (K = 1, ω = 1): 1",
    ]
    x, (now,) = lines(panels(figure, 1)[0])
    assert now == pytest.approx(np.maximum(x, 0))


def test_every_learnable_name_is_drawn_as_it_runs_in_eval_mode():
    activations = [nudged(fa.get_activation(name, 3)) for name in [*LEARNABLE, "raf"]]
    starts = [fa.get_activation(name, 3) for name in [*LEARNABLE, "raf"]]
    figure = fa.plot_curves(nn.Sequential(*activations))
    assert len(figure.subfigs) == len(activations)
    for row, modules in enumerate(zip(activations, starts, strict=True)):
        for module, style in zip(modules, ("-", "--"), strict=True):
            x, drawn = lines(panels(figure, row)[0], style)
            expected = module.eval()(torch.tensor(x).float()[:, None].repeat(1, 3)).detach().T
            assert drawn == pytest.approx(expected[: len(drawn)].numpy(), rel=1e-4, abs=1e-5)
        assert np.abs(lines(panels(figure, row)[1])[1]).max() > 1e-3


@pytest.mark.parametrize(
    "build", [nn.PReLU, lambda n: fa.PReLU(n, axis=-3), lambda n: fa.PReLU(n, axis=0)]
)
def test_of_many_channels_some_are_drawn_inside_the_range_of_all(build):
    activation = build(500)
    activation.weight.data = 0.25 + torch.linspace(1, 0, 500)
    figure = fa.plot_curves(activation.bfloat16())
    assert titles(figure) == ["PReLU: one activation, 48 of 500 channels"]
    changes = panels(figure)[1]
    assert lines(changes)[1][:, 0] / -3 == pytest.approx((np.arange(48) + 0.5) / 48, abs=0.01)
    assert changes.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(-3)


def test_a_rational_in_groups_has_a_line_for_each_group():
    grouped = nudged(fa.RationalActivation(groups=3, channels=12))
    figure = fa.plot_curves(grouped, torch.ones(2, 12))
    assert titles(figure) == ["RAF: one activation, 3 groups"]
    x, drawn = lines(panels(figure)[0])
    expected = grouped(torch.tensor(x).float()[:, None].repeat(1, 12))[:, ::4].detach().T
    assert drawn == pytest.approx(expected.numpy(), abs=1e-5)


class Snake(nn.Module):
    """As BigVGAN writes it, for inputs of shape (batch, channels, time)."""

    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor([1.0, 2.0]))

    def forward(self, x):
        alpha = self.alpha[None, :, None]
        return x + torch.sin(alpha * x) ** 2 / alpha


@pytest.mark.parametrize("wrap", [fa.fuse, lambda base: fa.FourierActivation(base=base)])
def test_a_module_in_plain_pytorch_is_drawn_where_it_is_fused_or_a_base(wrap):
    figure = fa.plot_curves(wrap(Snake()), torch.ones(1, 2, 5))
    x, drawn = lines(panels(figure)[0])
    assert drawn == pytest.approx(np.array([x + np.sin(a * x) ** 2 / a for a in (1, 2)]))


def test_a_deep_model_is_one_row_with_a_line_for_each_block():
    blocks = [fa.FourierActivation(1, 1.0, [depth, 0, 0], base="silu") for depth in range(60)]
    figure = fa.plot_curves(
        nn.ModuleDict({"net": nn.ModuleDict({"blocks": nn.Sequential(*blocks)})})
    )
    _, changes, bar = panels(figure)
    assert lines(changes)[1][:, 0] == pytest.approx(range(60))
    assert len({tuple(line.get_color()) for line in changes.lines}) == 60
    names = [label.get_text() for label in bar.get_yticklabels()]
    assert (len(names), names[0], names[-1]) == (12, "blocks.0", "blocks.59")


def test_the_start_outlasts_training_loading_and_pickling_or_is_given():
    trained = nudged(nn.Sequential(fa.SwishTrainable(), fa.FourierActivation(1, 1.0, [0, 0, 1])))
    loaded = nn.Sequential(fa.SwishTrainable(), fa.FourierActivation(1, 1.0, [0, 0, 1]))
    loaded.load_state_dict(trained.state_dict())
    figure = fa.plot_curves(pickle.loads(pickle.dumps(loaded)))
    x, (start,) = lines(panels(figure)[0], "--")
    assert start == pytest.approx(x / (1 + np.exp(-x)))
    checkpoint = copy.deepcopy(loaded.state_dict())
    loaded[1].coefficients.data[0] += 2
    figure = fa.plot_curves(loaded, start=checkpoint)
    assert not lines(panels(figure, 0)[1])[1].any()
    assert lines(panels(figure, 1)[1])[1] == pytest.approx(2)


def test_a_start_that_was_set_after_construction_is_remembered():
    activation = fa.PReLU(2)
    activation.weight.data = torch.tensor([0.5, 1.0])
    remember_start(activation)
    assert list(activation.state_dict()) == ["weight"]
    x, starts = lines(panels(fa.plot_curves(nudged(copy.deepcopy(activation))))[0], "--")
    assert sorted(starts[:, 0] / x[0]) == [0.5, 1.0]


@pytest.mark.parametrize("recompute", [False, True])
def test_the_inputs_inside_fused_blocks_are_set_against_the_period(recompute):
    torch.manual_seed(0)
    curve = fa.FourierActivation(omega=math.pi)
    blocks = fa.FeedForward(1, 1, curve, recompute=recompute), fa.GatedFFN(1, 1, "prelu", True)
    for layer, weight, bias in ((blocks[0].fc1, 1, 0), (blocks[1].gate_proj, 0, 2)):
        nn.init.constant_(layer.weight, weight)
        nn.init.constant_(layer.bias, bias)
    figure = fa.plot_curves(nn.Sequential(*blocks), torch.randn(100_000, 1))
    inputs = panels(figure)[2]
    assert inputs.get_title() == "Its inputs: 68% within the period"
    assert inputs.patches[0].get_bbox().intervalx == pytest.approx([-1, 1])
    assert mean_and_deviation(inputs) == pytest.approx((0, 1), abs=0.04)
    assert mean_and_deviation(panels(figure, 1)[2]) == pytest.approx((2, 0), abs=0.04)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_patched_model_gives_the_inputs_that_its_own_activations_had(name):
    model = zoo.build(name)[0].eval()
    seen, twin = [], copy.deepcopy(model)
    paths = [each.path for each in fa.patch(model, "fourier", False, residual=True).replaced]
    for path in paths:
        twin.get_submodule(path).register_forward_pre_hook(lambda _, x: seen.append(x[0].detach()))
    twin(input_ids=zoo.TOKENS)
    inputs = panels(fa.plot_curves(model, {"input_ids": zoo.TOKENS}))[2]
    assert len(inputs.lines) == len(seen) > 1
    for line, x in zip(inputs.lines, seen, strict=True):
        counts, _ = np.histogram(x, 100, inputs.get_xlim())
        expected = counts / x.numel() / (np.ptp(inputs.get_xlim()) / 100)
        assert line.get_ydata() == pytest.approx(expected, abs=0.02 * expected.max())


def test_only_the_curve_of_the_active_adapter_is_drawn():
    import peft

    model = zoo.build("llama")[0]
    fa.patch(model, "fourier", residual=True, fourier_harmonics=1)
    config = peft.LoraConfig(r=1, target_modules=["up_proj"])
    model = fa.add_to_adapter(peft.get_peft_model(model, config))
    fa.activation_parameters(model)[0].data[0] = 0.5
    _, changes, inputs = panels(fa.plot_curves(model, (zoo.TOKENS,)))
    assert lines(changes)[1] == pytest.approx(0.5)
    assert len(changes.lines) == len(inputs.lines) == 1


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = fa.FourierActivation(), fa.SwishTrainable()

    def forward(self, many, few):
        return self.used(many), self.used(x=few), self.used(few[:0])


def test_calls_count_by_their_size_and_an_activation_that_is_not_reached_says_so():
    many, few = torch.zeros(90_000), torch.full((10_000,), 5.0)
    figure = fa.plot_curves(Experts(), (many, torch.cat([few, torch.tensor([math.nan])])))
    assert panels(figure)[2].get_title() == "Its inputs: 90% within the period"
    assert panels(figure)[0].get_xlim() == (-5, 5)
    assert panels(figure, 1)[2].get_title() == "This batch gave it no inputs"


def test_a_rational_that_scales_its_rows_shows_the_scaled_inputs():
    scaling = fa.RationalActivation(input_scaling=True)
    curves, _, inputs = panels(fa.plot_curves(scaling, torch.linspace(100, 200, 5000)))
    x, (now,) = lines(curves)
    assert now[abs(x) < 3] == pytest.approx(gelu(x)[abs(x) < 3], abs=0.02)
    assert mean_and_deviation(inputs) == pytest.approx((0, 3**0.5), abs=0.03)


class Restless(nn.Module):
    """Changes its state and draws numbers at every call, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("cache", torch.zeros(1))
        self.cached = 1

    def forward(self, x):
        self.calls += 1
        self.cache, self.cached = torch.zeros(len(x)), len(x)
        return x + torch.rand(()) + random.random() + np.random.rand()


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_as_they_were(fails):
    def state():
        draws = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        tensors = [
            (id(t), t._version, t.tolist()) for t in model.state_dict(keep_vars=True).values()
        ]
        hooks = [(m.training, dict(m._forward_pre_hooks)) for m in model.modules()]
        return draws, np.random.get_state()[2], tensors, hooks, model[0].cached

    noisy = fa.get_activation("eelu", 4)
    model = nn.Sequential(
        Restless(), nn.BatchNorm1d(4), noisy, nn.Linear(4, 4), nn.Dropout().eval()
    )
    calls = []
    noisy.register_forward_pre_hook(lambda _, x: calls.append(x[0].shape))
    loss = model(torch.randn(3, 4)).sum()
    before = state()
    if fails:
        with pytest.raises(RuntimeError, match="running_mean"):
            fa.plot_curves(model, torch.ones(8, 5))
    else:
        fa.plot_curves(model, torch.ones(8, 4))
    assert state() == before
    assert calls == [(3, 4)] + [(8, 4)] * (not fails)  # The user's hook sees no grid of ours.
    loss.backward()


def test_a_compiled_model_is_seen_into_and_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = torch.compile(nn.Sequential(nn.Identity(), nn.PReLU()).eval(), backend=backend)
    with torch.no_grad():
        model(x := torch.ones(8))
    assert mean_and_deviation(panels(fa.plot_curves(model, x))[2])[0] == pytest.approx(1, abs=0.04)
    assert len(graphs) == 1


def test_a_path_is_drawn_as_it_is_written():
    picture = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        fa.plot_curves(nn.ModuleDict({r"$\nonsense$": fa.SwishTrainable()})).savefig(
            picture, format="svg"
        )
    assert r"SwishTrainable: $\nonsense$</text>" in picture.getvalue()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": {}}, TypeError, "model must be an nn.Module, got dict"),
        ({"model": fa.FeedForward(2, 2, "gelu")}, ValueError, "no elementwise activation with"),
        ({"model": fa.Maxout(2)}, ValueError, "no elementwise activation with"),
        ({"model": fa.SwishTrainable(device="meta")}, ValueError, "on the meta device"),
        ({"inputs": "words"}, TypeError, "inputs must be a tensor, a tuple or a mapping, got str"),
        ({"start": fa.SwishTrainable()}, TypeError, "start must be a state dict"),
        ({"start": {}}, ValueError, "start does not fit"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fa.plot_curves(**{"model": fa.SwishTrainable(), **arguments})


def test_without_matplotlib_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        fa.plot_curves(fa.SwishTrainable())


@pytest.mark.slow
def test_matplotlib_is_imported_by_the_call_and_pyplot_never():
    program = (
        "import sys, fourier_act as fa; assert 'matplotlib' not in sys.modules;"
        "fa.plot_curves(fa.PReLU()); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
