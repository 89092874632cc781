"""FourierActivation, its function, and its start from Euler's formulas."""

import copy
import math
import pickle

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.testing import assert_close

import fourier_act as fa
from fourier_act import FourierActivation, fourier_coefficients
from fourier_act.catalogue import CATALOGUE
from fourier_act.functional import fourier

GELU_FIT = [0.70606926, -0.70490285, 0.02611167, 1, -0.5]
PUBLISHED = [0.21817653, 0.11933743, -0.42374375, 0.83152562, -0.59184718]
X = torch.linspace(-4, 4, 24).reshape(2, 3, 4)
OMEGAS = st.just(1.0) | st.floats(1e-7, 1e17)
KINDS = [{}, {"base": "gelu"}, {"channels": 4}, {"trainable": False}]


def series(x, coefficients, omega=1.0):
    """The definition, term by term in float64. Channels are on the last axis."""
    coefficients = torch.as_tensor(coefficients, dtype=torch.float64)
    harmonics = coefficients.shape[-1] // 2
    angles = x.double()[..., None] * omega * torch.arange(1, harmonics + 1)
    basis = torch.cat([torch.ones_like(angles[..., :1]), angles.cos(), angles.sin()], -1)
    return (basis * coefficients).sum(-1).to(x.dtype)


def assert_near(actual, expected, error):
    assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=error)


def midpoints(bound, count):
    return ((torch.arange(count, dtype=torch.float64) + 0.5) * 2 / count - 1) * bound


def ramp_coefficients(corner, harmonics, omega):
    """Those of max(x - corner, 0), integrated by hand."""
    half = math.pi / omega
    k = omega * np.arange(1, harmonics + 1)
    a = (np.cos(k * half) - np.cos(k * corner)) / k**2
    b = -(half - corner) * np.cos(k * half) / k - np.sin(k * corner) / k**2
    return np.concatenate([[(half - corner) ** 2 / 4], a, b]) / half


def moved(activation):
    """The module, as if training had changed every parameter."""
    with torch.no_grad():
        for parameter in activation.parameters():
            parameter.add_(torch.rand_like(parameter) / 4)
    return activation


class TestEulersFormulas:
    def test_gelu_gives_the_known_values(self):
        coefficients = fourier_coefficients("gelu")
        assert coefficients.dtype == torch.float64
        assert_near(coefficients, GELU_FIT, 5e-9)

    @pytest.mark.parametrize(
        ("harmonics", "bound", "error"), [(2, math.pi, 0.446), (2, 2, 0.181), (21, math.pi, 0.152)]
    )
    def test_the_fit_has_the_known_error(self, harmonics, bound, error):
        x = midpoints(bound, 20_000)
        difference = series(x, fourier_coefficients("gelu", harmonics)) - F.gelu(x)
        assert difference.square().mean().sqrt() == pytest.approx(error, abs=5e-4)

    @pytest.mark.parametrize("omega", [0.01, 0.4, 1, 3])
    def test_kinks_are_integrated_exactly_at_64_harmonics(self, omega):
        def ramp(corner):
            return ramp_coefficients(corner, 64, omega)

        floor = np.eye(129)[0] * -0.05
        for init, expected in [
            ("relu", ramp(0)),
            ("brelu", ramp(0) - ramp(1)),
            ("dis_relu", ramp(-0.05) + floor),
            (lambda x: (x - 0.7371).clip(0), ramp(0.7371)),
        ]:
            assert_near(fourier_coefficients(init, 64, omega), expected, 1e-11 / omega)

    def test_a_jump_is_integrated(self):
        k = np.arange(1, 9)
        expected = [
            (math.pi - 0.3) / 2,
            *(-np.sin(0.3 * k) / k),
            *((np.cos(0.3 * k) - (-1) ** k) / k),
        ]
        assert_near(fourier_coefficients(lambda x: x > 0.3, 8), np.array(expected) / math.pi, 1e-6)

    def test_a_wide_window_does_not_step_over_the_bend(self):
        omega = 1e-4
        exact = mpmath.quad(lambda x: x * mpmath.ncdf(x), [-40, 0, 40, math.pi / omega])
        a0 = fourier_coefficients("gelu", omega=omega)[0].item()
        assert a0 == pytest.approx(float(exact) * omega / (2 * math.pi), rel=1e-12)

    @pytest.mark.slow
    def test_every_fixed_curve_of_the_catalogue_is_a_name(self):
        x = midpoints(math.pi, 4096)
        basis = torch.stack([0.5 + 0 * x, x.cos(), x.sin()])
        for name in CATALOGUE.keys() - {"abs_relu"}:
            with fa.use_backend("reference"), torch.no_grad():
                values = fa.get_activation(name).eval()(x)
            assert_near(fourier_coefficients(name.upper(), 1), 2 * (basis * values).mean(1), 1e-5)

    @pytest.mark.parametrize(
        ("function", "name"),
        [
            (nn.GELU(), "gelu"),
            (F.silu, "silu"),
            (nn.ReLU(inplace=True), "relu"),
            (nn.PReLU(), "prelu"),
            (nn.Sequential(nn.Tanh(), nn.Dropout()), "tanh"),
            (np.arctan, "arctan"),
            (lambda x: np.maximum(x, 0, out=x), "relu"),
            (math.tanh, "tanh"),
            (lambda x: x if x > 0 else math.expm1(x), "elu"),
            (lambda x: max(x, 0), "relu"),
        ],
    )
    def test_callables_may_take_tensors_arrays_or_floats(self, function, name):
        assert_near(fourier_coefficients(function, 5), fourier_coefficients(name, 5), 1e-12)

    def test_a_float32_network_is_a_start_and_is_left_as_it_was(self):
        network = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
        exact = fourier_coefficients(network, 64)
        assert network.training
        assert network[0].weight.dtype == torch.float32
        assert_near(fourier_coefficients(lambda x: network(x), 64), exact, 1e-6)

    def test_a_series_is_its_own_expansion(self):
        activation = moved(FourierActivation(omega=0.5, dtype=torch.float64))
        assert_near(fourier_coefficients(activation, omega=0.5), activation.coefficients, 1e-12)

    def test_the_callers_context_does_not_change_the_result(self):
        with torch.device("meta"), torch.autocast("cpu"), fa.use_backend("cuda"):
            coefficients = fourier_coefficients(fa.functional.gelu)
        assert_near(coefficients, GELU_FIT, 5e-9)

    @given(st.integers(1, 64), OMEGAS)
    def test_sine_is_the_first_harmonic_at_any_omega(self, harmonics, omega):
        curve = FourierActivation(harmonics, omega, "sine")
        assert curve.coefficients.count_nonzero() == curve.b[0] == 1
        assert (
            fourier_coefficients("SINE", harmonics, omega).tolist() == curve.coefficients.tolist()
        )

    def test_changing_a_result_does_not_change_the_next(self):
        fourier_coefficients("gelu").zero_()
        assert_near(fourier_coefficients("gelu"), GELU_FIT, 5e-9)

    @pytest.mark.parametrize(
        ("init", "error", "message"),
        [
            ("gleu", ValueError, "Did you mean 'gelu'"),
            *[(name, ValueError, "one fixed curve") for name in ("abs_relu", "raf", "swiglu")],
            (torch.log, ValueError, "finite on .* got nan"),
            (lambda x: 1 / x**2, ValueError, "integrable|finite"),
            (lambda x: x - x.mean(), ValueError, "depend on each other"),
            (lambda x: x + torch.rand_like(x), ValueError, "random"),
            (lambda x: x * 1j, TypeError, "real number"),
            (math.sqrt, TypeError, "given a float: ValueError"),
            (None, TypeError, "name of an activation"),
        ],
    )
    def test_what_is_not_a_curve_is_refused(self, init, error, message):
        for make in (fourier_coefficients, FourierActivation):
            with pytest.raises(error, match=f"(?s)^init must.*({message})"):
                make(init=init)


class TestModule:
    def test_the_default_is_five_parameters_at_the_gelu_fit(self, backend):
        activation = FourierActivation(device=backend.device, inplace=True)
        assert list(activation.state_dict()) == ["coefficients"]
        assert_near(activation.coefficients.cpu(), GELU_FIT, 6e-8)
        assert_close(activation(X.to(backend.device)).cpu(), series(X, GELU_FIT))

    def test_channels_have_their_own_curves_and_share_a_learned_omega(self, backend):
        activation = moved(FourierActivation(3, 0.7, channels=3, axis=1, learn_omega=True))
        parameters = list(activation.parameters())
        expected = series(X.movedim(1, -1), *parameters).movedim(-1, 1)
        expected_gradients = torch.autograd.grad(expected.sum(), parameters)
        output = activation.to(backend.device)(X.to(backend.device))
        assert_close(output.cpu(), expected)
        gradients = torch.autograd.grad(output.sum(), list(activation.parameters()))
        assert_close(gradients, expected_gradients, check_device=False)

    def test_a_shared_curve_sums_the_gradients_of_all_its_uses(self):
        activation = FourierActivation()
        model = nn.Sequential(activation, nn.Identity(), activation)
        (coefficients,) = fa.activation_parameters(model)
        assert_close(
            torch.autograd.grad(model(X).sum(), coefficients),
            torch.autograd.grad(series(series(X, coefficients), coefficients).sum(), coefficients),
        )

    @pytest.mark.parametrize("channels", [None, 2])
    def test_a0_a_and_b_are_views(self, channels):
        activation = FourierActivation(channels=channels)
        with torch.no_grad():
            activation.a0.fill_(1)
            activation.a.copy_(torch.tensor([2, 3]))
            activation.b.copy_(torch.tensor([4, 5]))
        assert (activation.coefficients == torch.arange(1, 6)).all()

    @pytest.mark.parametrize("convert", [list, tuple, np.array, torch.tensor])
    def test_coefficients_are_a_start(self, convert):
        activation = FourierActivation(1, init=convert([1, 2, 3]), channels=2)
        assert activation.coefficients.tolist() == [[1, 2, 3], [1, 2, 3]]

    def test_the_start_is_a_copy(self):
        start = torch.ones(5, dtype=torch.float64)
        activation = FourierActivation(init=start, dtype=torch.float64)
        start.zero_()
        activation.reset_parameters()
        assert activation.coefficients.tolist() == [1] * 5

    @pytest.mark.parametrize("learn_omega", [False, True])
    def test_a_module_made_on_the_meta_device_resets_to_its_start(self, learn_omega):
        settings = {"omega": 0.5, "init": F.mish, "channels": 4, "learn_omega": learn_omega}
        with torch.device("meta"):
            activation = FourierActivation(**settings)
            frozen = activation.freeze()
            assert activation(torch.empty(2, 4)).is_meta
        for module in (activation, frozen):
            module.to_empty(device="cpu").reset_parameters()
            assert torch.equal(module(X), FourierActivation(**settings)(X))

    def test_copies_keep_the_curve_and_the_sharing(self):
        activation = moved(FourierActivation(omega=2, init=lambda x: x**2))
        model = nn.Sequential(activation, activation)
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert twin[0] is twin[1]
            assert twin[0] is not activation
            assert torch.equal(twin(X), model(X))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    def test_freeze_copies_todays_curve(self, dtype):
        activation = moved(FourierActivation(channels=3, axis=1, learn_omega=True, dtype=dtype))
        frozen, expected = activation.eval().freeze(), activation(X.to(dtype))
        assert frozen.omega == activation.omega.item()
        assert not frozen.training
        assert not list(frozen.parameters())
        assert list(frozen.state_dict()) == ["coefficients", "omega"]
        moved(activation)
        frozen.reset_parameters()
        assert_close(frozen(X.to(dtype)), expected)

    def test_pretrained_is_the_published_curve_and_frozen(self):
        activation = FourierActivation.pretrained()
        assert torch.equal(activation.coefficients, torch.tensor(PUBLISHED))
        assert activation.omega == 1
        assert not list(activation.parameters())
        assert FourierActivation.pretrained(trainable=True).coefficients.requires_grad

    def test_pretrained_has_the_curve_of_each_published_model(self):
        for name, published in {
            "vit-3m": PUBLISHED,
            "vit-22m": [0.1946, -0.0287, -0.2574, 1.0493, -0.7560],
            "ViT-304M": [0.0318, 0.0949, -0.1500, 0.6452, -0.4169],
        }.items():
            assert_close(FourierActivation.pretrained(name)(X), series(X, published))
        with pytest.raises(ValueError, match="name must be one of vit-3m, vit-22m, vit-304m"):
            FourierActivation.pretrained("vit-1b")

    def test_repr(self):
        assert repr(FourierActivation()) == "FourierActivation(harmonics=2, omega=1)"
        assert repr(FourierActivation(3, channels=8, axis=1, learn_omega=True, device="meta")) == (
            "FourierActivation(harmonics=3, learn_omega=True, channels=8, axis=1)"
        )
        assert repr(FourierActivation.pretrained()).endswith("trainable=False)")

    @pytest.mark.parametrize(
        ("name", "error", "values"),
        [
            ("harmonics", ValueError, [0, 65]),
            ("harmonics", TypeError, [2.0, True, "2"]),
            ("omega", ValueError, [0, -1, math.inf, math.nan, 1e39]),
            ("omega", TypeError, ["1", True, None]),
            ("channels", ValueError, [0]),
            ("axis", TypeError, [None]),
            ("init", ValueError, [[1, 2, 3], [[0] * 5] * 2, [math.nan] * 5, [1e39] * 5, [[1], []]]),
            ("init", TypeError, [["1"] * 5, [True] * 5, torch.ones(5) * 1j, 3]),
            ("trainable", TypeError, ["false"]),
            ("learn_omega", TypeError, ["no"]),
            ("dtype", TypeError, [torch.int32]),
        ],
    )
    def test_a_bad_argument_is_named(self, name, error, values):
        for value in values:
            with pytest.raises(error, match=f"^{name} must"):
                FourierActivation(**{name: value})

    def test_coefficients_replaced_by_too_few_never_reach_a_kernel(self):
        activation = FourierActivation(8)
        activation.coefficients = nn.Parameter(torch.ones(5))
        with pytest.raises(ValueError, match=r"coefficients must have shape \(17,\)"):
            activation(X)

    @pytest.mark.parametrize("learn_omega", [False, True])
    def test_torch_fx_traces_it(self, learn_omega):
        activation = FourierActivation(omega=0.5, learn_omega=learn_omega)
        assert torch.equal(torch.fx.symbolic_trace(activation)(X), activation(X))


class TestStateDict:
    @pytest.mark.parametrize("assign", [False, True])
    @pytest.mark.parametrize("learn_omega", [False, True])
    @pytest.mark.parametrize("source", [{}, {"omega": 0.3}, {"omega": 0.3, "learn_omega": True}])
    def test_loading_gives_the_curve_that_was_saved(self, source, learn_omega, assign):
        saved = nn.Sequential(moved(FourierActivation(**source)))
        loaded = nn.Sequential(FourierActivation(omega=2, learn_omega=learn_omega))
        state = saved.state_dict()
        loaded.load_state_dict(state, assign=assign)
        assert list(state) == ["0.coefficients", "0.omega"][: 2 if source else 1]
        assert isinstance(loaded[0].omega, nn.Parameter if learn_omega else float)
        assert all(parameter.dtype == torch.float32 for parameter in loaded.parameters())
        assert_close(loaded(X), saved(X))

    def test_a_fixed_omega_stays_exact_in_a_16_bit_model(self):
        loaded = FourierActivation()
        loaded.load_state_dict(FourierActivation(omega=0.1).bfloat16().state_dict())
        assert loaded.omega == 0.1
        loaded.reset_parameters()
        assert loaded.omega == 1

    def test_an_omega_that_learned_to_be_negative_keeps_its_curve(self, tmp_path):
        activation, fixed = FourierActivation(learn_omega=True), FourierActivation()
        nn.init.constant_(activation.omega, -0.5)
        fixed.load_state_dict(activation.state_dict())
        activation.save(tmp_path / "curve.json")
        for twin in (fixed, activation.freeze(), FourierActivation.load(tmp_path / "curve.json")):
            assert twin.omega == 0.5
            assert_close(twin(X), activation(X))

    @pytest.mark.parametrize(
        ("state", "message"),
        [
            ({"coefficients": torch.ones(7), "omega": torch.tensor([3.0])}, "size mismatch"),
            ({"coefficients": torch.ones(5), "omega": torch.tensor([0.0])}, "omega must be above"),
            ({"coefficients": torch.ones(5), "omega": torch.ones(2)}, "omega must be a single"),
            ({}, "Missing key"),
        ],
    )
    def test_a_failed_load_changes_nothing(self, state, message):
        activation = FourierActivation(omega=2)
        before = activation(X)
        with pytest.raises(RuntimeError, match=message):
            activation.load_state_dict(state)
        assert torch.equal(activation(X), before)


def with_omega(omega, **options):
    return moved(FourierActivation(omega=omega, init=PUBLISHED, **options))


def stacked(models, x):
    def member(state):
        return functional_call(models[0], state, x)

    return torch.vmap(member)(stack_module_state(models))


class TestTorchFunc:
    @settings(max_examples=30)
    @given(OMEGAS, OMEGAS.filter(lambda omega: omega != 1), st.sampled_from(KINDS))
    def test_a_state_dict_brings_its_omega_to_one_call(self, own, other, kind):
        models = [fa.FeedForward(4, 4, with_omega(omega, **kind)) for omega in (own, other)]
        expected, keys = [model(X) for model in models], list(models[0].state_dict())
        for model, output in zip(models, expected, strict=True):
            assert torch.equal(functional_call(models[0], model.state_dict(), X), output)
        assert torch.equal(models[0](X), expected[0])
        assert (models[0].act.omega, list(models[0].state_dict())) == (own, keys)

    def test_a_state_dict_can_be_differentiated_batched_and_compiled(self):
        curves = [with_omega(omega) for omega in (0.3, 2)]
        states = [curve.state_dict() for curve in curves]

        def call(state):
            return functional_call(curves[0], state, X)

        batch = {key: torch.stack([state[key] for state in states]) for key in states[0]}
        assert_close(torch.vmap(call)(batch), torch.stack([curve(X) for curve in curves]))
        assert_close(torch.compile(call, backend="eager", fullgraph=True)(states[1]), curves[1](X))
        found = torch.func.grad(lambda state: call(state).sum())(states[1])
        expected = torch.func.grad(lambda state: series(X, **state).sum())(states[1])
        assert_close(found, expected, rtol=1e-5, atol=1e-5)

    def test_no_number_is_read_from_another_device(self):
        """Reading one is what waits for a GPU, and the meta device refuses it."""
        curve = with_omega(0.3).to("meta")
        for state in (curve.state_dict(), {"omega": torch.ones(1, device="meta")}):
            assert functional_call(curve, state, X.to("meta")).is_meta

    @settings(max_examples=30)
    @given(st.lists(OMEGAS, min_size=2, max_size=3), st.sampled_from(KINDS))
    def test_an_ensemble_is_right_or_refused(self, omegas, kind):
        models = [nn.Sequential(with_omega(omega, **kind)) for omega in omegas]
        if len(set(omegas)) > 1:
            with pytest.raises(KeyError, match="fixed_omega_is"):
                stack_module_state(models)
            for model in models[1:]:
                model[0].omega = omegas[0]
        x = X / max(1, omegas[0])
        assert_close(stacked(models, x), torch.stack([model(x) for model in models]))

    def test_a_process_group_gets_no_buffer_to_broadcast_and_its_ranks_stay_alike(
        self, monkeypatch
    ):
        earlier = FourierActivation()
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        for curve, count in ((FourierActivation(), 0), (earlier, 1)):
            curve.load_state_dict(
                state := with_omega(2).state_dict()
            )  # which one rank may do alone
            assert len(list(curve.buffers())) == count
            assert torch.equal(functional_call(curve, state, X), curve(X))

    def test_learned_omegas_may_differ_in_an_ensemble(self):
        curves = [with_omega(omega, learn_omega=True) for omega in (1, 2, 0.3)]
        assert_close(stacked(curves, X), torch.stack([curve(X) for curve in curves]))

    def test_a_loaded_omega_counts_in_every_twin(self):
        curve = FourierActivation(base="gelu")
        model = nn.Sequential(curve, curve.on("silu"))
        for each in (copy.deepcopy(model), model):
            each[0].load_state_dict(FourierActivation(omega=2, base="gelu").state_dict())
            assert list(each[1].state_dict()) == ["residual_coefficients", "omega"]
            with pytest.raises(KeyError, match="fixed_omega_is_2"):
                stack_module_state([each[1], FourierActivation(base="silu")])

    @pytest.mark.parametrize("on_meta", [{"device": "meta"}, {}])
    def test_a_checkpoint_leaves_nothing_on_the_meta_device(self, on_meta):
        curve = FourierActivation(**on_meta) if on_meta else FourierActivation().to("meta")
        curve.load_state_dict(FourierActivation().state_dict(), assign=True)
        assert all(buffer.is_cpu for buffer in curve.buffers())


class TestFunction:
    @pytest.mark.parametrize("shape", [(3,), (4, 7)])
    @pytest.mark.parametrize("omega", [2, 0.5, torch.tensor(0.5), torch.tensor([[0.5]])])
    def test_it_is_the_series(self, shape, omega):
        coefficients = torch.randn(shape)
        assert_close(fourier(X, coefficients, omega), series(X, coefficients, omega))

    def test_a_tensor_omega_gets_a_gradient(self):
        inputs = (torch.randn(3, 2), torch.randn(3, 5), torch.tensor(0.7))
        inputs = tuple(tensor.double().requires_grad_() for tensor in inputs)
        assert torch.autograd.gradcheck(lambda *tensors: fourier(*tensors, axis=0), inputs)

    @pytest.mark.parametrize(
        ("name", "error", "values"),
        [
            ("coefficients", TypeError, [GELU_FIT, torch.ones(5, dtype=torch.int64)]),
            ("coefficients", ValueError, [torch.ones(s) for s in [(), 1, 4, 131, (1, 4, 5)]]),
            ("omega", ValueError, [0, math.nan, torch.ones(2), torch.ones((), device="meta")]),
            ("omega", TypeError, ["1", torch.tensor(1)]),
            ("axis", TypeError, [1.0]),
            ("x", TypeError, [torch.arange(3), [1.0]]),
        ],
    )
    def test_a_bad_argument_is_named(self, name, error, values):
        for value in values:
            with pytest.raises(error, match=f"^{name} must"):
                fourier(**{"x": X, "coefficients": torch.ones(5), name: value})
