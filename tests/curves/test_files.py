"""Saving and loading curves: JSON files, and checkpoints."""

import argparse
import errno
import json
import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fourier_act import FourierActivation

load = FourierActivation.load

CURVE = {"K": 2, "w": 1.0, "a0": 0.5, "a": [1.0, 2.0], "b": [3.0, 4.0]}
COEFFICIENTS = [0.5, 1, 2, 3, 4]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "curve.json"


def authors_entries(prefix="", **changes):
    entries = {"a0": [0.5], "a": [[1.0, 2]], "b": [[3.0, 4]], "kvec": [1.0, 2], **changes}
    return {prefix + key: torch.tensor(v) for key, v in entries.items() if v is not None}


def assert_refused(path, cause, **options):
    with pytest.raises(ValueError, match=cause) as error:
        load(path, **options)
    assert str(path) in str(error.value)


def test_a_saved_file_has_the_published_form(path):
    FourierActivation(init=COEFFICIENTS).save(str(path))
    assert json.loads(path.read_bytes()) == CURVE


@settings(max_examples=25)
@given(data=st.data(), bits=st.sampled_from([32, 64]), channels=st.sampled_from([None, 1, 3]))
def test_every_bit_survives(path, data, bits, channels):
    harmonics, dtype = data.draw(st.integers(1, 3)), getattr(torch, f"float{bits}")
    numbers = st.floats(width=bits, allow_nan=False, allow_infinity=False)
    size = (channels or 1) * (2 * harmonics + 1)
    values = torch.tensor(data.draw(st.lists(numbers, min_size=size, max_size=size)), dtype=dtype)
    values = values.reshape(channels, -1) if channels else values
    omega = data.draw(st.floats(1e-3, 1e3))
    FourierActivation(harmonics, omega, values, channels, axis=1, dtype=dtype).save(path)
    loaded = load(path)
    assert loaded.coefficients.dtype == dtype
    assert torch.equal(loaded.coefficients.detach().view(torch.uint8), values.view(torch.uint8))
    assert (loaded.omega, loaded.channels) == (omega, channels)
    assert channels is None or loaded.axis == 1


def test_load_takes_the_modules_options(path):
    FourierActivation(omega=0.5, channels=2, learn_omega=True).save(path)
    assert [name for name, _ in load(path).named_parameters()] == ["coefficients"]
    assert not list(load(path, trainable=False).parameters())
    loaded = load(path, learn_omega=True, axis=0, dtype=torch.float64)
    assert (loaded.omega.item(), loaded.omega.dtype, loaded.axis) == (0.5, torch.float64, 0)
    assert load(path, device="meta").coefficients.is_meta


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CURVE, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(CURVE).encode("utf-16"),
        json.dumps({**CURVE, "K": 2.0, "w": 1}).encode(),
        json.dumps({**CURVE, "a0": [0.5], "a": [[1, 2]], "b": [[3, 4]]}).encode(),
        json.dumps({**CURVE, "axis": "x", "dtype": 1, "seed2": {"a0": 9}, "é": math.nan}).encode(),
    ],
    ids=["bom-crlf", "utf-16", "number-types", "tensor-shapes", "other-keys"],
)
def test_files_from_other_writers_load(path, content):
    path.write_bytes(content)
    assert load(path).coefficients.tolist() == COEFFICIENTS


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"K": 3}, "K is 3, but a and b hold 2"),
        ({"K": "2"}, "K must hold real numbers"),
        ({"K": 65, "a": [0] * 65, "b": [0] * 65}, "K must be from 1 to 64"),
        ({"K": 0, "a": [], "b": []}, "a and b must both hold K"),
        ({"w": 0}, "w must be above 0"),
        ({"w": -1}, "w must be above 0"),
        ({"w": [1, 2]}, "w must be a single number"),
        ({"a0": None}, "a0 must hold real numbers, got None"),
        ({"a0": True}, "a0 must hold real numbers, got True"),
        ({"a0": [1, 2]}, "a0 must hold one number"),
        ({"a0": 1e39}, "must fit float32"),
        ({"a0": 10**400}, "a0 must fit float64"),
        ({"a": [1]}, r"got shapes \(1,\) and \(2,\)"),
        ({"a": [1, "2"]}, "a must hold real numbers"),
        ({"a": [[1, 2], [3]]}, "a must have rows of equal length"),
        ({"b": [1, math.nan]}, "b must be finite"),
        ({"fourier_act": {"dtype": "int8"}}, "dtype is float32 or float64"),
        ({"fourier_act": {"axis": "last"}}, "axis must be an integer"),
    ],
)
def test_an_inconsistent_file_is_named_with_the_cause(path, changes, cause):
    path.write_text(json.dumps({**CURVE, **changes}))
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (json.dumps(CURVE).encode()[:-4], "not valid JSON .*line 1"),
        (b'{"K": "\xff"}', "not valid JSON"),
        (b"[1, 2, 3]", "must be a JSON object"),
        (b"[" * 200_000, "nested more than 32 levels"),
        (b'{"K": 2, "a0": 1, "a": [1, 2]}', "lacks w, b"),
        (b'{"w": 2, ' + json.dumps(CURVE).encode()[1:], "w is given twice"),
        (b"PK\x03\x04 cut short", "not a readable PyTorch checkpoint"),
    ],
    ids=["empty", "cut", "bytes", "list", "deep", "missing", "twice", "archive"],
)
def test_a_damaged_file_is_named_with_the_cause(path, content, cause):
    path.write_bytes(content)
    assert_refused(path, cause)


def test_a_missing_file_or_folder_is_named(tmp_path):
    path = tmp_path / "absent" / "curve.json"
    for use in (load, FourierActivation().save):
        with pytest.raises(FileNotFoundError) as error:
            use(path)
        assert error.value.filename == str(path)


@pytest.mark.parametrize("name", ["coefficients", "omega"])
def test_a_curve_that_is_not_finite_is_not_saved(path, name):
    activation = FourierActivation(learn_omega=True)
    path.write_text("old")
    nn.init.constant_(getattr(activation, name), math.nan)
    with pytest.raises(ValueError, match=f"curve.json: {name} must be finite"):
        activation.save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch, step, failure):
    def fail(*arguments):
        raise failure

    path.write_text("old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(failure)):
        FourierActivation().save(path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    path.write_text("old")
    path.chmod(0o640)
    link = path.with_name("latest.json")
    link.symlink_to(path)
    FourierActivation(init=COEFFICIENTS).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    assert json.loads(path.read_bytes()) == CURVE


def test_saving_never_replaces_what_is_not_a_file(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        FourierActivation().save(path)
    assert path.is_fifo()


@pytest.mark.parametrize(
    ("changes", "omega"),
    [
        ({}, 1),
        ({"kvec": [0.5, 1]}, 0.5),
        ({"w": 0.25}, 0.25),
        ({"a": None, "b": None, "kvec": None, "_a": [[1.0, 2]], "_b": [[3.0, 4]]}, 1),
        ({"a": None, "b": None, "_a": [[1.0, 2]], "_b": [[3.0, 4]], "progress": 0.0}, 1),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_the_authors_entries_load_into_a_model(changes, omega, assign):
    activation = FourierActivation(omega=3)
    state = authors_entries("0.", **changes) | authors_entries("1.0.", **changes)
    keys = list(state)
    nn.Sequential(activation, nn.Sequential(activation)).load_state_dict(state, assign=assign)
    assert activation.coefficients.tolist() == COEFFICIENTS
    assert (activation.coefficients.dtype, activation.omega) == (torch.float32, omega)
    assert list(state) == keys


@pytest.mark.parametrize("channels", [1, 3])
def test_the_authors_per_channel_entries_load(channels):
    activation = FourierActivation(channels=channels, trainable=False)
    rows = {"a0": [0.5] * channels, "a": [[1.0, 2]] * channels, "b": [[3.0, 4]] * channels}
    activation.load_state_dict(authors_entries(**rows))
    assert activation.coefficients.tolist() == [COEFFICIENTS] * channels


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kvec": [1.0, 3]}, "kvec must be 1..2"),
        ({"kvec": [1.0]}, "kvec must be 1..2"),
        ({"b": [[3.0]]}, "a and b must both hold"),
        ({"b": None}, "act.a0"),
        ({"route_logits": [[0.0, 0]]}, "act.route_logits"),
        ({"kfact_inv": [1.0, 0.5]}, "act.kfact_inv"),
        ({"unknown": 1.0}, "act.unknown"),
        ({"progress": 0.5}, "progress is 0.5, so its harmonics were annealed"),
    ],
)
def test_entries_that_mean_another_curve_are_refused(path, changes, cause):
    state = authors_entries("act.", **changes)
    with pytest.raises(RuntimeError, match=cause):
        nn.ModuleDict({"act": FourierActivation()}).load_state_dict(state)
    torch.save(state, path)
    assert_refused(path, cause)


@pytest.mark.parametrize("zipped", [True, False])
def test_load_finds_the_shared_curve_in_a_training_checkpoint(path, zipped):
    model = authors_entries("shared_act.") | authors_entries("blocks.0.ffn.act.")
    model["head.weight"] = torch.ones(2, 2)
    for checkpoint in (authors_entries(), {"state_dict": model, "config": {"depth": 1}}):
        torch.save(checkpoint, path, _use_new_zipfile_serialization=zipped)
        assert load(path).coefficients.tolist() == COEFFICIENTS


@pytest.mark.parametrize(
    ("progress", "anneals", "factor"),
    [(0.0, False, 1), (0.0, True, 1), (0.8, False, 1), (0.8, True, math.exp(-0.5 * 0.8))],
)
def test_the_authors_imagenet_checkpoints_give_the_curve_that_ran(path, progress, anneals, factor):
    layout = {"a": None, "b": None, "_a": [[1.0, 2]], "_b": [[3.0, 4]], "progress": progress}
    state = authors_entries("shared_act.", **layout) | authors_entries(
        "blocks.0.ffn.act.", **layout
    )
    config = {"variant": "fact_k2_global", "anneal_harmonics": anneals, "anneal_rate": 0.5}
    torch.save({"state_dict": state, "test_acc": 0.6, "config": config}, path)
    assert load(path).coefficients.tolist() == pytest.approx([0.5, 1, 2 * factor, 3, 4 * factor])


@pytest.mark.parametrize("entry", ["progress", "kfact_inv", "phi"])
def test_another_curve_is_refused_also_at_the_top_and_when_not_strict(path, entry):
    state = authors_entries(**{entry: 0.5})
    with pytest.raises(RuntimeError, match=entry):
        FourierActivation().load_state_dict(state, strict=False)
    torch.save(state, path)
    assert_refused(path, entry)


def test_one_of_several_curves_is_chosen_by_name(path):
    model = nn.ModuleDict({"act": FourierActivation(), "pre_act": FourierActivation(3, omega=0.1)})
    torch.save({"model": model.state_dict()}, path)
    assert_refused(path, "different curves.*model.act.*model.pre_act")
    assert_refused(path, "name must be one of", name="absent")
    for name, activation in model.items():
        loaded = load(path, name=name)
        assert torch.equal(loaded.coefficients, activation.coefficients)
        assert loaded.omega == activation.omega


def test_a_checkpoint_without_a_curve_is_refused(path):
    torch.save(nn.Linear(1, 1).state_dict(), path)
    assert_refused(path, "no Fourier curve")


def test_a_checkpoint_with_pickled_objects_is_not_loaded(path):
    torch.save({**authors_entries(), "options": argparse.Namespace()}, path)
    assert_refused(path, "not safe to load")


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_keeps_the_axis_of_the_channels(nested, tmp_path):
    act = FourierActivation(channels=4, axis=1)
    state = {"model": torch.nn.Sequential(act).state_dict()} if nested else act.state_dict()
    torch.save(state, tmp_path / "model.pt")
    assert FourierActivation.load(tmp_path / "model.pt").axis == 1
    assert FourierActivation.load(tmp_path / "model.pt", axis=0).axis == 0
    assert list(act.state_dict()) == ["coefficients"]
