"""Selecting by name, by configuration and by file."""

import json
import subprocess
import sys
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch
from support.paths import ROOT

import fourier_act as fa
from fourier_act.catalogue import CATALOGUE
from fourier_act.config import describe

EXAMPLES = ROOT / "examples"


def config(name, **keys):
    return {"ffn_activation": name, "ffn_activation_config": keys}


def load(folder, content, name="model.yaml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return fa.load_config(folder / name)


def test_the_lists_of_names():
    assert len(set(fa.ELEMENTWISE_ACTIVATIONS)) == len(CATALOGUE) + 4 >= 41
    assert fa.GLU_VARIANTS == ("swiglu", "geglu", "reglu")
    assert fa.ALL_ACTIVATIONS == fa.ELEMENTWISE_ACTIVATIONS + fa.GLU_VARIANTS


@pytest.mark.parametrize("description", describe(), ids=lambda description: description.name)
def test_every_name_builds_what_its_description_says(description):
    name = description.name
    block = fa.get_ffn(name.upper(), 4, 6)
    assert block(torch.randn(2, 4)).shape == (2, 4)
    module = block if name in fa.GLU_VARIANTS else fa.get_activation(name.title(), 6)
    assert type(module) is getattr(fa, description.class_name)
    assert description.formula
    assert description.source
    if name not in fa.GLU_VARIANTS:
        assert isinstance(block, fa.FeedForward)
        assert repr(block.act) == repr(module)
        parameters = {path.split(".")[0] for path, _ in module.named_parameters()}
        assert parameters == set(description.learnable)


def test_a_description_comes_from_the_definition():
    described = {description.name: description for description in describe()}
    assert tuple(described) == fa.ALL_ACTIVATIONS
    assert described["prelu"][1:] == (
        "PReLU",
        "x if x > 0, else weight x",
        "Parametric ReLU (He et al., 2015)",
        {"weight": 0.25},
        {},
        ("prelu_init",),
    )
    assert described["eelu"].constants == {"eps": 0.1}
    assert "below 0" in described["softexp"].formula


@pytest.mark.parametrize(
    ("name", "key", "attribute"),
    [
        ("prelu", "prelu_init", "weight"),
        ("swish_trainable", "swish_beta", "beta"),
        *[
            (key.rpartition("_")[0], key, key.rpartition("_")[2])
            for key in (
                *("elu_alpha", "celu_alpha", "swish_beta", "leaky_relu_slope", "pelu_alpha"),
                *("mpelu_alpha", "mpelu_beta", "felu_alpha", "eelu_alpha", "eelu_beta"),
                *("pdelu_alpha", "preu_alpha", "preu_beta", "softexp_alpha", "fourier_omega"),
            )
        ],
    ],
)
def test_each_number_reaches_its_attribute(name, key, attribute):
    assert getattr(fa.get_activation(config(name, **{key: 0.375})), attribute) == 0.375


def test_the_keys_of_raf_maxout_and_fourier():
    raf = fa.get_activation(
        "raf",
        raf_degrees=[3, 2],
        raf_version="c",
        raf_approx_func="TANH",
        raf_trainable=False,
        raf_input_scaling=True,
    )
    assert repr(raf) == repr(fa.RationalActivation((3, 2), "C", "tanh", False, True))
    assert fa.get_activation("maxout", 4, maxout_pieces=3).proj.weight.shape == (12, 4)
    keys = {"fourier_harmonics": 3, "fourier_init": "ReLU", "fourier_trainable": False}
    fourier = fa.get_activation("fourier", 4, **keys)
    assert torch.equal(fourier.coefficients, fa.FourierActivation(3, init="relu").coefficients)
    assert not list(fourier.parameters())


def test_a_fourier_curve_per_channel_and_a_learned_omega():
    keys = {"fourier_per_channel": True, "fourier_learn_omega": True}
    module = fa.get_activation("fourier", 4, axis=1, **keys)
    assert (module.coefficients.shape, module.axis) == ((4, 5), 1)
    assert module.omega.requires_grad
    assert fa.get_ffn(config("fourier", **keys), 4, 6).act.channels == 6
    assert fa.get_activation("fourier", 4, fourier_per_channel=False).channels is None
    with pytest.raises(ValueError, match="needs its channel count"):
        fa.get_activation("fourier", **keys)


@pytest.mark.parametrize("base", ["SiLU", torch.nn.SiLU()], ids=str)
def test_a_fourier_base_is_a_name_or_a_module(base):
    x = torch.randn(5)
    found = fa.get_activation(config("fourier", fourier_base=base))(x)
    torch.testing.assert_close(found, x * x.sigmoid())


@pytest.mark.parametrize("start", [[0, 0, 1], torch.tensor([0.0, 0.0, 1.0]), torch.sin])
def test_a_fourier_start_may_be_coefficients_or_a_function(start):
    module = fa.get_activation("fourier", fourier_harmonics=1, fourier_init=start)
    assert module.coefficients.tolist() == pytest.approx([0, 0, 1], abs=1e-7)


def test_listed_coefficients_give_the_number_of_harmonics():
    assert fa.get_activation("fourier", fourier_init=[0.5] * 7).harmonics == 3


FIELDS = {**config("prelu", prelu_init=0.5), "ffn_hidden_size": 3, "layers": 12}


@pytest.mark.parametrize(
    "given",
    [
        FIELDS,
        {"model": FIELDS, "training": {}},
        {"model": "bert", **FIELDS},
        {"model": {"layers": 12}, **FIELDS},
        SimpleNamespace(**FIELDS),
        SimpleNamespace(model=SimpleNamespace(**FIELDS)),
        {**FIELDS, "ffn_activation_config": SimpleNamespace(prelu_init=0.5)},
    ],
)
def test_a_config_is_a_mapping_or_an_object_at_either_level(given):
    assert fa.get_activation(given).weight.tolist() == [0.5] * 3


@pytest.mark.parametrize("given", [{}, {"model": None}, SimpleNamespace(), config(None)])
def test_the_default_is_silu(given):
    assert type(fa.get_activation(given)) is fa.SiLU


def test_arguments_override_the_config_and_leave_it_alone():
    module = fa.get_activation(FIELDS, 2, axis=1, dtype=torch.float64, prelu_init=0.1)
    assert (module.weight.tolist(), module.axis) == ([0.1, 0.1], 1)
    assert FIELDS["ffn_activation_config"] == {"prelu_init": 0.5}


def test_keys_of_other_activations_and_empty_values_are_ignored():
    module = fa.get_activation(config("elu", celu_alpha=2, raf_version="Z", elu_alpha=None))
    assert module.alpha == 1


def test_get_ffn_passes_arguments_to_the_block_and_keys_to_the_activation():
    block = fa.get_ffn(FIELDS, 4, 6, bias=False, dtype=torch.float64, prelu_init=0.1)
    assert block.fc1.bias is None
    assert block.act.weight.tolist() == [0.1] * 6


@pytest.mark.parametrize(
    ("name", "gate"), [("swiglu", fa.SiLU), ("geglu", fa.GELU), ("reglu", fa.ReLU)]
)
def test_gated_names_are_for_get_ffn(name, gate):
    assert type(fa.get_ffn(config(name), 4, 6).act_fn) is gate
    with pytest.raises(ValueError, match="get_ffn"):
        fa.get_activation(name)


BAD_KEYS = [
    ("elu", {"elu_alpah": 1}, "'elu_alpah' is not a key.*Did you mean elu_alpha"),
    ("mpelu", {"alpha": 1}, "'alpha' is not a key.*Did you mean mpelu_alpha"),
    ("relu", {"raf_degree": 1}, "Did you mean raf_degrees.*relu takes no keys"),
    ("elu", {"elu_alpha": "big"}, "elu_alpha must be a finite number, got 'big'"),
    ("elu", {"elu_alpha": True}, "elu_alpha must be a finite number, got True"),
    ("celu", {"celu_alpha": 0}, "celu_alpha must be a finite number above 0"),
    ("pelu", {"pelu_alpha": 0.1}, "pelu_alpha must be a finite number above 0.1"),
    ("eelu", {"eelu_eps": -1}, "eelu_eps must be a finite number of at least 0"),
    ("maxout", {"maxout_pieces": 2.5}, "maxout_pieces must be an integer"),
    ("raf", {"raf_degrees": [5]}, "raf_degrees must be a list of two integers from 1 to 16"),
    ("raf", {"raf_degrees": [5, 17], "raf_version": "E"}, "raf_degrees.*; raf_version.*A, B"),
    ("raf", {"raf_approx_func": "mish"}, "raf_approx_func must be one of gelu"),
    ("raf", {"raf_trainable": "maybe"}, "raf_trainable must be true or false"),
    ("fourier", {"fourier_harmonics": 65}, "fourier_harmonics must be an integer from 1 to 64"),
    ("fourier", {"fourier_omega": 0}, "fourier_omega must be a finite number above 0"),
    ("fourier", {"fourier_init": "raf"}, "fourier_init must be a list.*or one of silu"),
]


@pytest.mark.parametrize(("name", "keys", "message"), BAD_KEYS)
def test_a_bad_key_is_named_and_fails_the_schema(name, keys, message):
    with pytest.raises(ValueError, match=message):
        fa.get_activation(config(name, **keys), 4)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.Draft202012Validator(fa.config_schema()).validate(
            {"model": config(name, **keys)}
        )


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("FAct", ValueError, r"'FAct', which is unknown. Did you mean fourier\? .{,99}$"),
        ("siren", ValueError, "Did you mean sine"),
        ("acorn", ValueError, "unknown. It must be .*ALL_ACTIVATIONS"),
        ("gleu", ValueError, "'gleu'.*Did you mean .*one of silu, gelu"),
        (config(3), ValueError, "ffn_activation is 3, which is not a name"),
        (config("elu", elu_alpha=float("nan")), ValueError, "elu_alpha must be a finite"),
        (config("elu", elu_alpha=1, ELU_ALPHA=2), ValueError, "elu_alpha is given more than once"),
        (config("fourier", fourier_init=[0] * 4), ValueError, "fourier_init must hold"),
        ({**FIELDS, "ffn_activation_config": [1]}, ValueError, "config must be a mapping"),
        ({"model": config("elu"), **config("relu")}, ValueError, "ffn_activation is given more"),
        ({**FIELDS, "ffn_hidden_size": 0}, ValueError, "ffn_hidden_size must be an integer"),
        ("maxout", ValueError, "give dim"),
        (None, TypeError, "config_or_name must be"),
        (torch.nn.GELU(), TypeError, "config_or_name must be"),
        (Path("model.yaml"), TypeError, "load_config"),
    ],
)
def test_a_bad_config_is_explained(given, error, message):
    with pytest.raises(error, match=message):
        fa.get_activation(given)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ffn_activaton": "mish"}, "Did you mean ffn_activation"),
        ({"ffn_activation": "elu", "elu_alpha": 2}, "belongs in ffn_activation_config"),
        (config(None, elu_alpha=2), "without ffn_activation, so silu is used"),
    ],
)
def test_a_field_that_would_be_missed_silently_gives_a_warning(fields, message):
    with pytest.warns(UserWarning, match=message):
        fa.get_activation({"model": fields})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("raf", fa.RationalActivation),
        ("swiglu", fa.SiLU),
        ("mish", fa.Mish),
        ("fourier", fa.FourierActivation),
    ],
)
def test_the_examples_load_and_fit_the_schema(name, kind):
    loaded = fa.load_config(EXAMPLES / f"{name}.yaml")
    jsonschema.Draft202012Validator(fa.config_schema()).validate(loaded)
    assert kind in map(type, fa.get_ffn(loaded, 4, 6).children())


def test_the_schema_is_valid_json_schema_and_allows_any_letter_case():
    schema = json.loads(json.dumps(fa.config_schema()))
    jsonschema.validate(config("RAF", raf_version="n", raf_degrees=[3, 2]), schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid(config("rafx"))


YAML = "model:\n  ffn_activation: elu\n  ffn_activation_config:\n    elu_alpha: 0.001\n"
JSON = json.dumps({"model": config("elu", elu_alpha=0.001)}, indent=2)


@pytest.mark.parametrize(("text", "name"), [(YAML, "a.yml"), (JSON, "a.JSON"), (JSON, "a.yaml")])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("0.001", "1e-3"),
        lambda text: text.replace("0.001", '"0.001"'),
        str.upper,
    ],
    ids=["bom", "utf-16", "crlf", "exponent", "quoted", "capitals"],
)
def test_files_as_people_save_them(tmp_path, text, name, save):
    assert repr(fa.get_activation(load(tmp_path, save(text), name))) == "ELU(alpha=0.001)"


def test_other_fields_come_back_with_numbers_as_numbers(tmp_path):
    text = "base: &base {lr: 3e-4, a: -.5}\nrun: {<<: *base, a: 1.5E3, name: 1e3x}"
    assert load(tmp_path, text) == {
        "base": {"lr": 3e-4, "a": -0.5},
        "run": {"lr": 3e-4, "a": 1500.0, "name": "1e3x"},
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", YAML + "    elu_alpha: 2\n", "elu_alpha is given a second time on line 5"),
        ("a.json", '{"model": {}, "model": {}}', "model is given 2 times"),
        ("a.yaml", YAML.replace("0.001", "0,001"), "elu_alpha must be a finite number"),
        ("a.yaml", YAML.replace("    ", "\t"), "line 4"),
        ("a.json", JSON[:-2], "line"),
        ("a.yaml", b"name: caf\xe9\n", "position 9"),
        ("a.yaml", "", "holds nothing"),
        ("a.yaml", "- elu", "holds a list"),
        ("a.yaml", "a: !!python/object/apply:builtins.int [1]", "python/object"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"(?s){name}: .*{message}"):
        load(tmp_path, content, name)


@pytest.mark.slow
def test_a_bare_name_loads_no_heavy_library():
    program = (
        "import sys, torch; before = set(sys.modules); import fourier_act as fa;"
        "fa.get_activation('prelu', 4); fa.get_ffn('swiglu', 2, 4);"
        "print(*{'pydantic', 'yaml', 'scipy', 'sympy'} & (set(sys.modules) - before))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


class ClassLevelKeys:
    elu_alpha = 0.5


class ClassConfig:
    ffn_activation = "elu"
    ffn_activation_config = ClassLevelKeys()


TupleKeys = namedtuple("TupleKeys", "elu_alpha")
TupleConfig = namedtuple("TupleConfig", "ffn_activation ffn_activation_config")


@pytest.mark.parametrize("given", [ClassConfig, ClassConfig(), TupleConfig("elu", TupleKeys(0.5))])
def test_attributes_count_wherever_an_object_keeps_them(given):
    assert fa.get_activation(given).alpha == 0.5


@pytest.mark.parametrize("start", [torch.ones(7), np.ones(7)])
def test_an_array_of_coefficients_gives_the_number_of_harmonics(start):
    assert fa.get_activation("fourier", fourier_init=start).harmonics == 3


def test_a_numpy_boolean_is_not_a_number():
    with pytest.raises(ValueError, match="elu_alpha must be a finite number"):
        fa.get_activation("elu", elu_alpha=np.True_)


def test_get_ffn_reads_keys_as_get_activation_does():
    assert fa.get_ffn("elu", 4, 8, ELU_ALPHA=0.5).act.alpha == 0.5
    with pytest.raises(ValueError, match="Did you mean prelu_init"):
        fa.get_ffn("prelu", 4, 8, prelu_int=0.1)


def test_yaml_numbers_are_never_octal_or_in_base_60(tmp_path):
    path = tmp_path / "config.yaml"
    fields = "ffn_activation: fourier\nothers: [0x10, 1_000, -007, 0.5, .inf, 1:30.5]\n"
    path.write_text(fields + "ffn_activation_config: {fourier_harmonics: 010}")
    config = fa.load_config(path)
    assert fa.get_activation(config).harmonics == 10
    assert config["others"] == [16, 1000, -7, 0.5, float("inf"), "1:30.5"]
    path.write_text(fields + "ffn_activation_config:\n  fourier_omega: 1:30")
    with pytest.raises(ValueError, match="fourier_omega must be"):
        fa.load_config(path)


@pytest.mark.parametrize("content", ["", "// a comment\n{}"])
def test_a_file_that_is_not_json_says_so(tmp_path, content):
    path = tmp_path / "config.json"
    path.write_text(content)
    with pytest.raises(ValueError, match=r"not valid JSON .*line 1"):
        fa.load_config(path)
