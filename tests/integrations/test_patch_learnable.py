"""`patch` on models whose activations have parameters already, and on patches that meet."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import census
from support.backends import kernel_calls
from torch import nn
from torch.testing import assert_close

import fourier_act as fa

AUDIO = torch.randn(2, 2, 9, generator=torch.Generator().manual_seed(0))


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


class Snake(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        self.channels, self.alpha = channels, nn.Parameter(0.5 + torch.rand(channels))

    def forward(self, x):
        return snake(x, self.alpha[:, None])


class Viewing(Snake):
    def forward(self, x):
        return snake(x, self.alpha.view(1, self.channels, 1))


class Transposing(Snake):
    def forward(self, x):
        return snake(x.transpose(1, 2), self.alpha).transpose(1, 2)


class Unpacking(Snake):
    def forward(self, x):
        _, channels, _ = x.shape
        return snake(x, self.alpha.view(channels, 1))


class Norm(Viewing):
    def forward(self, x):
        return 9 * self.alpha.view(1, self.channels, 1) * F.normalize(x, dim=1)


class Scale(Viewing):
    def forward(self, x):
        return self.alpha.view(1, self.channels, 1) * x


class Logarithmic(Snake):
    def forward(self, x):
        return snake(x, self.alpha[:, None].exp())


def codec(*activations, widths=(4, 4, 4)):
    layers, inputs = [], 2
    for activation, width in zip(activations, widths, strict=False):
        layers += [nn.Conv1d(inputs, width, 3, padding=1), activation]
        inputs = width
    return nn.Sequential(*layers, nn.Conv1d(inputs, 2, 3, padding=1))


def outcome(model):
    y = model(AUDIO)
    return [y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))]


def paths(findings):
    return [each.path for each in findings]


@pytest.mark.parametrize("kind", [Snake, Viewing, Transposing, Unpacking])
def test_an_activation_is_found_whatever_shape_it_asks_for(kind):
    model = codec(kind(), Norm(), Scale())
    fused = copy.deepcopy(model)
    with torch.inference_mode():
        report = fa.patch(fused)
    assert (paths(report.replaced), report.left) == (["1"], [])
    with kernel_calls() as calls:
        assert_close(outcome(fused), outcome(model))
    assert len(calls) == 3  # forward, again for the norm that reads it, and backward
    assert paths(fa.patch(fused, "fourier", residual=True).replaced) == ["1"]
    assert_close(fused(AUDIO), model(AUDIO))


def test_a_model_on_the_meta_device_gets_the_same_places():
    def built():
        model = codec(Viewing(), nn.PReLU(4), nn.GELU())
        assert paths(fa.patch(model, "fourier", residual=True).replaced) == ["1", "3", "5"]
        return model

    with torch.device("meta"):
        empty = built()
    empty.load_state_dict((model := built()).state_dict(), assign=True)
    assert_close(empty(AUDIO), model(AUDIO))


def test_fused_activations_are_listed_and_drawn_beside_their_start():
    model = codec(Snake(), fa.fuse(Snake()), Scale())
    fa.patch(model)
    assert set(fa.activation_parameters(model)) == {model[1].alpha, model[3].alpha}
    starts = [model[at].alpha.detach().double().clone() for at in (1, 3)]
    for each in fa.activation_parameters(model):
        each.data += 1
    for row, alpha in zip(fa.plot_curves(model).subfigs, starts, strict=True):
        start = next(line for line in row.axes[0].lines if line.get_linestyle() == "--")
        x, y = map(torch.tensor, start.get_data())
        assert torch.isclose(snake(x, alpha[:, None]), y).all(1).any()


def test_the_same_formula_by_name_keeps_its_values():
    model = codec(Snake(), Viewing(), Logarithmic())
    named = copy.deepcopy(model)
    report = fa.patch(named, "snake")
    notes = [each.outcome.rpartition(", ")[2].split()[0] for each in report.replaced]
    assert notes == ["with", "with", "without"]
    assert_close(named[:5](AUDIO), model[:5](AUDIO))


def test_the_report_says_when_the_values_are_averaged():
    layers = nn.Unflatten(-1, (4, 2)), nn.PReLU(4), nn.Flatten()
    model = nn.Sequential(nn.Linear(2, 8), *layers, nn.Linear(8, 2))
    model[2].weight.data = torch.tensor([0, 0.1, 0.5, 0.6])
    assert "with the mean of the values" in fa.patch(model, "prelu").replaced[0].outcome
    assert_close(model[2].weight.data, torch.tensor([0.3]))


def test_apertus_keeps_its_xielu_by_name():
    model, run = census.build("transformers", "apertus")
    for name, each in model.float().named_parameters():
        each.data += 0.3 * ("alpha" in name)
    expected = run(model)
    fa.patch(model, "xielu")
    assert_close(run(model), expected, rtol=1e-4, atol=1e-4)


def test_a_checkpoint_from_before_the_patch_reaches_the_bases():
    original, model = (codec(Snake(), nn.PReLU(4), fa.FourierActivation(3, 0.5)) for _ in range(2))
    for each in original.parameters():
        each.data += 0.1
    fa.patch(model, "fourier", residual=True)
    missing, unexpected = model.load_state_dict(original.state_dict(), strict=False)
    assert (missing, unexpected) == ([f"{at}.residual_coefficients" for at in (1, 3, 5)], [])
    assert_close(model(AUDIO), original(AUDIO))


def test_a_base_that_was_fused_by_hand_is_saved(tmp_path):
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "codebook_size": 8}
    config = transformers.DacConfig(**sizes, downsampling_ratios=[2, 2], n_codebooks=2)
    model = transformers.DacModel(config).eval()
    for path, layer in list(model.named_modules()):
        if type(layer).__name__ == "Snake1d":
            nn.init.uniform_(layer.alpha, 0.5, 2)
            model.set_submodule(path, fa.fuse(layer))
    fa.patch(model, "fourier", residual=True)
    model.save_pretrained(tmp_path)
    loaded = fa.from_pretrained(transformers.DacModel, tmp_path)
    assert_close(loaded.state_dict(), model.state_dict())


def test_unpatch_takes_a_module_that_was_fused_again_by_hand():
    model = codec(Snake())
    expected = outcome(model)
    fa.patch(model)
    fa.unpatch(model)
    assert not fa.activation_parameters(model)
    fa.patch(model)
    model[1] = fa.fuse(model[1])
    fa.unpatch(model)
    assert_close(outcome(model), expected)


@pytest.mark.parametrize(
    ("name", "options", "first"),
    [
        ("fourier", {"residual": True}, {"fourier_per_channel": True}),
        ("fourier", {}, {"fourier_per_channel": True}),
        ("raf", {}, {"raf_groups": 2}),
    ],
)
def test_no_other_block_joins_one_blocks_channels(name, options, first):
    model = codec(nn.GELU(), nn.GELU(), nn.GELU(), widths=(4, 4, 6))
    fa.patch(model, name, targets="1", **options, **first)
    fa.patch(model, name, **options)
    assert [model[at].channels for at in (1, 3, 5)] == [4, None, None]
    assert model[3] is model[5]


def test_a_clamp_does_not_hide_a_width():
    if not hasattr(transformers, "DeepseekV4Config"):
        pytest.skip("this version of transformers has no DeepSeek-V4")
    model, _ = census.build("transformers", "deepseek_v4")
    report = fa.patch(model, "fourier", residual=True, fourier_per_channel=True)
    assert any("shared_experts" in path for path in paths(report.replaced))
    assert all("channels=" in each.outcome for each in report.replaced)


class TwoWidths(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.act = (
            nn.Linear(2, 4),
            nn.Linear(4, 6),
            nn.Linear(6, 2),
            nn.ReLU(),
        )

    def forward(self, x):
        return self.c(self.act(self.b(self.act(self.a(x)))))


def test_groups_name_the_place_whose_width_is_unknown():
    with pytest.raises(ValueError, match="raf_groups needs one known width; act has none"):
        fa.patch(TwoWidths(), "raf", raf_groups=2)


class Squared(nn.Module):
    def forward(self, x):
        return F.relu(x).square()


class Quick(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Adjustable(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = 1.702

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def test_a_users_class_that_is_only_a_formula_joins_its_series():
    model = codec(Squared(), Quick(), adjustable := Adjustable())
    expected = model(AUDIO)
    fa.patch(model, "fourier", residual=True)
    assert_close(model(AUDIO), expected)
    assert [model[at].is_one_functor() for at in (1, 3)] == [True, True]
    assert model[5].base is adjustable


class Accumulating(nn.Module):
    def __init__(self, activation, add):
        super().__init__()
        self.stem, self.add = nn.Conv1d(2, 4, 1), add
        self.drop = nn.Dropout(1e-9, inplace=True)
        self.body = nn.Sequential(activation, nn.Conv1d(4, 4, 1))
        self.tail = nn.Sequential(copy.deepcopy(activation), nn.Conv1d(4, 2, 1))

    def forward(self, x):
        x = self.stem(x)
        change = self.body(x)
        if self.add == "operator":
            x += change
        elif self.add == "method":
            x.add_(change)
        elif self.add == "function":
            x = torch.sin_(x) + change
        elif self.add == "module":
            x = self.drop(x) + change
        else:
            x[:, :2] += change[:, :2]
        return self.tail(x)


@pytest.mark.filterwarnings("ignore:patch could not replace")
@pytest.mark.parametrize("add", ["operator", "method", "function", "module", "slice"])
@pytest.mark.parametrize(("kind", "name"), [(Squared, None), (nn.ReLU, "fourier")])
def test_an_activation_whose_input_is_overwritten_is_left(kind, name, add):
    model = Accumulating(kind(), add)
    expected = outcome(model)[:2]
    report = fa.patch(model, name, residual=bool(name))
    assert (paths(report.replaced), paths(report.left)) == (["tail.0"], ["body.0"])
    assert "overwrites its input" in report.left[0].outcome
    assert_close(outcome(model)[:2], expected)


class Recording(Snake):
    def __init__(self):
        super().__init__()
        self.records, self.calls, self.seen = False, 0, []

    def forward(self, x):
        if self.records:
            self.calls += 1
            self.seen.append(x)
        return super().forward(x)


def test_recording_that_is_switched_on_later_sees_each_real_input_once():
    model = codec(Recording())
    assert paths(fa.patch(model).replaced) == ["1"]
    model[1].records = True
    model(AUDIO)
    assert model[1].calls == 1
    assert_close(model[1].seen, [model[0](AUDIO)])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_refusal_names_torchscript_and_our_own_kernels():
    with pytest.raises(fa.CannotFuse, match="submodule 0 is a kernel of its own"):
        fa.fuse(nn.Sequential(fa.GELU(), nn.Tanh()))
    scripted = torch.jit.script(snake) if hasattr(torch.jit, "script") else snake
    if scripted is snake:
        pytest.skip("this version of PyTorch has no TorchScript")
    kind = type("Scripted", (Snake,), {"forward": lambda m, x: scripted(x, m.alpha[:, None])})
    with pytest.raises(fa.CannotFuse, match=r"remove that one's @torch\.jit\.script"):
        fa.fuse(kind())
