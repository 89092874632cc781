"""Each check fails on a planted fault, and passes the same kernel without it."""

import re
from unittest import mock

import pytest
import torch
from support.backends import Target, required

from fourier_act import backends
from fourier_act.contract.op import Op, Wanted
from ptx import cuda_backend
from ptx.device import DEVICE, Fault
from ptx.programs import run
from ptx.syntax import Module

STORE = "st.global.b32 [%to], %r0;"
FIRST_WARP = "setp.lt.u32 %p0, %thread, 32;"
FIRST_LANE = "setp.eq.u32 %p0, %thread, 0;"
OTHER_WARP = "xor.b32 %r1, %slot, 512;"
OTHER_LANE = "xor.b32 %r1, %slot, 16;"
COPY = "cp.async.ca.shared.global [%slot], [%from], 4; cp.async.commit_group;"

# In each kernel, <sound|faulty> gives the two versions of a piece. Then comes the fault.
PLANTED = {
    "a load past the end": ("ld.global.b32 %r0, [%from+<28|32>];", "global .* out of bounds"),
    "a load before the start": ("ld.global.b32 %r0, [%from+<0|-4>];", "global .* out of bounds"),
    "a store past the end": (
        "setp.eq.u32 %p0, %index, 127; @%p0 st.global.b32 [%to+<12|16>], 0;",
        "global .* out of bounds",
    ),
    "a store to an input": ("st.global.b32 [<%to|%from>], 1;", "a store to an input"),
    "shared bounds": ("st.shared.b32 [%slot+<12|16>], 1;", "shared .* out of bounds"),
    "local bounds": ("st.local.b32 [depot+<12|16>], 1;", "local .* out of bounds"),
    "parameter bounds": ("ld.param.b32 %r0, [output+<4|8>];", "parameters .* out of bounds"),
    "a shared address as a global one": (
        "cvt.u64.u32 %d0, %slot; <cvta.shared.u64 %d0, %d0;|> st.b32 [%d0], 1;",
        "global .* out of bounds",
    ),
    "a misaligned vector": ("ld.global.v2.b32 {%r0, %r1}, [%from+<8|4>];", "misaligned"),
    "a misaligned shared store": ("st.shared.b32 [%slot+<4|2>], 1;", "misaligned"),
    "a misaligned copy": ("cp.async.cg.shared.global [%slot], [%from+<16|8>], 16;", "misaligned"),
    "a copy of too much": ("cp.async.ca.shared.global [%slot], [%from], 4, <4|8>;", "bad size"),
    "no barrier after a store": (
        f"{OTHER_WARP} st.shared.b32 [%slot], 1; <bar.sync 0;|> ld.shared.b32 %r0, [%r1];",
        "a race",
    ),
    "no barrier after a load": (
        f"{OTHER_WARP} {FIRST_WARP} st.shared.b32 [%slot], 1; bar.sync 0;"
        "@%p0 ld.shared.b32 %r0, [%r1]; <bar.sync 0;|> @!%p0 st.shared.b32 [%slot], 2;",
        "a race: a shared (store after a load|load after a store)",
    ),
    "two stores": ("st.shared.b32 [slots], <7|%thread>;", "two shared stores"),
    "lanes counted on to keep step": (
        f"{OTHER_LANE} st.shared.b32 [%slot], 1; <bar.warp.sync -1;|> ld.shared.b32 %r0, [%r1];",
        "a shared load after a store",
    ),
    "a lane overwrites what another reads": (
        f"{OTHER_LANE} ld.shared.b32 %r0, [%r1]; <bar.warp.sync -1;|> st.shared.b32 [%slot], 1;",
        "a shared store after a load",
    ),
    "a warp's barrier between warps": (
        f"{OTHER_WARP} st.shared.b32 [%slot], 1; <bar.sync 0|bar.warp.sync -1>;"
        "ld.shared.b32 %r0, [%r1];",
        "a race",
    ),
    "a warp's barrier with half of its lanes": (
        "and.b32 %r2, %thread, 16; shl.b32 %r2, 0xffff, %r2; st.shared.b32 [%slot], 1;"
        "bar.warp.sync %r2; xor.b32 %r1, %slot, <128|256>; ld.shared.b32 %r0, [%r1];",
        "a shared load after a store",
    ),
    "two threads store one result": (
        "xor.b64 %d0, %to, 16; <bar.sync 0;|> st.global.b32 [%d0], 1;",
        "two global stores",
    ),
    "a block reads another's result": (
        "ld.param.u64 %d0, [output]; bar.sync 0; setp.<lt|ge>.u32 %p0, %index, 64;"
        "@%p0 ld.global.b32 %r0, [%d0];",
        "a global load after a store",
    ),
    "a stale cache": ("ld.global<|.nc>.b32 %r0, [%to];", "a non-coherent load"),
    "a barrier in a branch": (f"{FIRST_WARP} <|@%p0> bar.sync 0;", "misses a barrier"),
    "a lane leaves before a barrier": (
        f"{FIRST_LANE} <|@%p0 ret;> bar.sync 0;",
        "misses a barrier",
    ),
    "two barriers": (
        f"{FIRST_WARP} <|@%p0 bra other;> bar.sync 0; ret; other: bar.sync 0;",
        "misses a barrier",
    ),
    "a shuffle in a branch": (
        f"{FIRST_LANE} <|@!%p0> shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1; bar.sync 0;",
        "never arrive",
    ),
    "a lane outside its mask": ("bar.warp.sync <-1|-2>;", "not in its own member mask"),
    "a shuffle from a lane that left": (
        f"{FIRST_LANE} <|@%p0 ret;> shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1; {STORE}",
        "an undefined value is stored",
    ),
    "a matrix without a lane": (
        f"{FIRST_LANE} <|@%p0 ret;> ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [%slot];",
        "after a lane has exited",
    ),
    "no wait for a copy": (
        f"{COPY} <cp.async.wait_group 0;|bar.sync 0;> ld.shared.b32 %r0, [%slot];",
        "read before its cp.async",
    ),
    "a wait for one group too few": (
        f"{COPY} cp.async.commit_group; cp.async.wait_group <1|2>; ld.shared.b32 %r0, [%slot];",
        "read before its cp.async",
    ),
    "a copy that is not committed": (
        "cp.async.ca.shared.global [%slot], [%from], 4; <cp.async.commit_group;|>"
        "cp.async.wait_group 0; ld.shared.b32 %r0, [%slot];",
        "read before its cp.async",
    ),
    "a copy over a copy": (f"{COPY} <cp.async.wait_all;|> {COPY}", "written before its cp.async"),
    "a barrier before the wait": (
        f"{OTHER_LANE} {COPY} bar.sync 0; cp.async.wait_all; <bar.sync 0;|>"
        "ld.shared.b32 %r0, [%r1];",
        "a shared load after a store",
    ),
    "an undefined register": (
        f"<mov.u32 %r1, 1;|> add.u32 %r0, %r1, 1; {STORE}",
        "an undefined value is stored",
    ),
    "a register that some lanes leave undefined": (
        f"{FIRST_LANE} <|@!%p0> mov.u32 %r0, 1; {STORE}",
        "an undefined value is stored",
    ),
    "an undefined choice": (f"selp.b32 %r0, 1, %r1, <1|0>; {STORE}", "undefined value is stored"),
    "an undefined guard": ("and.pred %p0, %p1, <0|1>; @%p0 ret;", "a guard is undefined"),
    "an undefined address": ("ld.global.b32 %r0, [<%from|%d0>];", "an address is undefined"),
    "unwritten shared memory": (
        f"st.shared.b<32|16> [%slot], 1; ld.shared.b32 %r0, [%slot]; {STORE}",
        "an undefined value is stored",
    ),
    "another block's shared memory": (
        f"setp.lt.u32 %p0, %index, <128|64>; @%p0 st.shared.b32 [%slot], 1;"
        f"ld.shared.b32 %r0, [%slot]; {STORE}",
        "an undefined value is stored",
    ),
    "an undefined value by way of memory": (
        f"st.local.b32 [depot], <1|%r1>; ld.local.b32 %r0, [depot]; st.shared.b32 [%slot], %r0;"
        f"ld.shared.b32 %r0, [%slot]; {STORE}",
        "an undefined value is stored",
    ),
    "a division by zero": (f"div.u32 %r0, 1, <1|0>; {STORE}", "an undefined value is stored"),
    "a loop with no end": ("again: <|bra again;>", "does not end"),
}


def versions(text):
    return [re.sub(r"<([^|]*)\|([^>]*)>", rf"\{group}", text) for group in (1, 2)]


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault(name):
    (sound, faulty), fault = versions(PLANTED[name][0]), PLANTED[name][1]
    with DEVICE.set(patience=10_000):
        run(sound, blocks=2)
        with pytest.raises(Fault, match=fault):
            run(faulty, blocks=2)


@pytest.mark.parametrize("name", ["no barrier after a store", "no barrier after a load"])
def test_a_race_is_found_in_the_other_order_of_warps_too(name):
    with DEVICE.set(reversed=True), pytest.raises(Fault, match="a race"):
        run(versions(PLANTED[name][0])[1])


def test_shared_memory_of_the_size_that_the_launch_chooses():
    before, body = ".extern .shared .align 16 .b8 more[];", "st.shared.b32 [more+60], 1;"
    run(body, before=before, shared_bytes=64)
    with pytest.raises(Fault, match="shared memory is accessed out of bounds"):
        run(body, before=before, shared_bytes=60)


@pytest.mark.parametrize(
    "launch", [{"threads": 65}, {"blocks": 0}, {"shared_bytes": 47 * 1024 + 1}], ids=str
)
def test_a_launch_that_a_gpu_would_refuse(launch):
    with pytest.raises(Fault, match="a bad launch"):
        run("", **launch)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"bar\.sync\s+0;", "", "a race|undefined"),
        (r"(ld\.global[^;]*\[%\w+)\]", r"\1+2]", "misaligned"),
        (r"st\.global\.v4[^;]*;", "mov.b32 _, 0;", "bytes are written"),
    ],
    ids=["no barriers", "shifted loads", "no vector stores"],
)
@pytest.mark.slow
def test_a_fault_planted_in_the_real_kernels_reaches_the_caller(pattern, replacement, fault):
    with required(Target("cuda")):
        library = cuda_backend.library()

    def damaged(module, name, function=Module.function):
        sound = function(module, name)
        lines = [re.sub(pattern, replacement, line) for line in sound.statements]
        return sound._replace(statements=[line for line in lines if line])

    op, x = Op("fourier", (2, 0), (1.0,)), torch.randn(2**14)
    arguments = op, x, torch.ones(5), None, None, x, Wanted(dx=True, dtable=True)
    with cuda_backend.interpreting():
        backend = backends.load("cuda", "cpu")
        backend.backward(*arguments)
        with (
            mock.patch.object(Module, "function", damaged),
            mock.patch.object(library, "assembled", library.assembled.__wrapped__),
            pytest.raises(Fault, match=fault),
        ):
            backend.backward(*arguments)
