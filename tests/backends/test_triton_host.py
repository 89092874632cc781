"""The Triton backend's host side: its plans, and the reasons that it gives for not loading."""

import json
import sys
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fourier_act import backends

triton = pytest.importorskip("triton")

from fourier_act.backends import triton as backend  # noqa: E402
from fourier_act_triton import fourier, plan, rational, runtime  # noqa: E402

DEVICE = "cpu" if runtime.INTERPRETED else "cuda"
HARMONICS = st.sampled_from([1, 2, 4, 5, 64])
ITEMSIZES = st.sampled_from([2, 4, 8])


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    monkeypatch.setattr(plan, "TILE_GROWTH", 1)


def planned(functor, shape, itemsize, statistics=0, per_channel=False, column_sums=0):
    layout = (*shape, *[shape[1] * shape[2]] * 3)
    uncached = plan.plan_launch.__wrapped__
    return uncached(functor, layout, itemsize, statistics, False, per_channel, True, column_sums)


def series(harmonics):
    return fourier.functor((harmonics, 1), 2 * harmonics + 2)


@given(
    HARMONICS,
    ITEMSIZES,
    st.integers(1, 10**6),
    st.integers(2, 5000),
    st.sampled_from([1, 1, 2, 3, 49, 1025, 50176]),
    st.booleans(),
)
def test_tiles_cover_the_input_within_the_workspace_and_run_limits(
    harmonics, itemsize, outer, channels, inner, per_channel
):
    functor, column_sums = series(harmonics), 2 * (inner == 1)
    if not per_channel and not column_sums:
        channels, inner = 1, channels * inner
    launch = planned(functor, (outer, channels, inner), itemsize, 0, per_channel, column_sums)
    steps, tile = launch.counts[6], launch.plan
    elements = outer * channels * inner
    assert steps <= 256
    assert launch.programs * steps * tile.rows * tile.channels * tile.inner >= elements
    table_chunks = launch.chunks if per_channel else launch.programs
    numbers = (table_chunks > 1) * table_chunks * functor.width * (channels if per_channel else 1)
    numbers += (launch.chunks > 1) * launch.chunks * column_sums * channels
    if elements >= 2**20:
        assert numbers * max(itemsize, 4) < 0.1 * elements * itemsize


@given(ITEMSIZES, st.integers(2**20, 2**32), st.sampled_from([1, 2, 33, 768, 10**5]))
def test_the_row_skeletons_workspace(itemsize, elements, inner):
    functor = rational.functor((16, 16, 2), 34)
    launch = planned(functor, (elements // inner, 1, inner), itemsize, statistics=2)
    assert launch.programs * functor.width * 8 < 0.1 * elements * itemsize


@given(HARMONICS, ITEMSIZES, st.integers(1, 10**7), st.sampled_from([1, 49, 3136]), st.booleans())
def test_the_batch_size_does_not_change_the_kernel(harmonics, itemsize, batch, inner, per_channel):
    shape = (96, inner) if per_channel else (1, 96 * inner)
    one, other = (
        planned(series(harmonics), (outer, *shape), itemsize, per_channel=per_channel).plan
        for outer in (1, batch)
    )
    assert one == other


@given(ITEMSIZES, st.integers(1, 255), st.integers(2**16, 2**31))
def test_a_few_long_rows_are_shared_among_many_programs(itemsize, rows, inner):
    launch = planned(rational.functor((5, 4, 0), 10), (rows, 1, inner), itemsize, statistics=2)
    steps, parts, tiles = launch.counts[6:]
    assert launch.programs == rows * parts
    assert (parts - 1) * steps < tiles <= parts * steps
    assert parts <= plan.MAX_PARTS
    assert launch.programs >= min(rows * min(tiles, plan.MAX_PARTS), 768) / 2


def test_a_plan_is_json_and_tells_functors_apart():
    one, other = (planned(each, (9, 1, 64), 2).plan for each in (series(2), series(3)))
    assert json.loads(json.dumps(one)) == one != other
    assert one != planned(replace(series(2), value=rational.value), (9, 1, 64), 2).plan


def test_the_launcher_asks_for_fused_multiply_add(monkeypatch):
    kernel, tiles = runtime.Kernel(series), planned(series(2), (9, 1, 64), 2).plan
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    kernel.jit = mock.MagicMock()
    kernel.launch((0, 0), 1, tiles, (), ())
    assert kernel.jit[1,].call_args.kwargs["enable_fp_fusion"] is True


@pytest.mark.parametrize(
    ("fault", "reason"), [("absent", "cannot be imported"), ("old", "3.6 or later, and found 3.1")]
)
def test_a_missing_or_old_triton(fault, reason, monkeypatch):
    monkeypatch.delitem(sys.modules, backend.__name__)
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.setattr(triton, "__version__", "3.1.0")
    with pytest.raises(backends.BackendUnavailable, match=reason):
        backends.load("triton", DEVICE)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    with pytest.raises(backends.BackendUnavailable, match="TRITON_INTERPRET=1"):
        backends.load("triton", "cpu")


def test_other_devices_are_refused():
    with pytest.raises(backends.BackendUnavailable, match="not meta"):
        backends.load("triton", "meta")


def test_a_damaged_cache_is_written_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURIER_ACT_CACHE", str(tmp_path))
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    backend._generated.__wrapped__("silu")
    (source,) = [path for path in tmp_path.rglob("*") if path.is_file()]  # and no bytecode
    sound = source.read_bytes()
    source.write_bytes(sound[:100])
    backend._generated.__wrapped__("silu")
    assert source.read_bytes() == sound


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOURIER_ACT_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(backend, "_generated", backend._generated.__wrapped__)
    with pytest.raises(backends.BackendUnavailable, match="FOURIER_ACT_CACHE"):
        backends.load("triton", DEVICE, "silu")
