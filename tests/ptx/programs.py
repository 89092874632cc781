"""Small kernels, written in PTX, for the interpreter's own tests."""

import torch
from support.backends import Target, required

from ptx import machine
from ptx.assembler import assemble
from ptx.device import DEVICE
from ptx.syntax import Module

# Each thread has 32 bytes of input at %from and 16 of output at %to, and 16 shared ones at %slot.
TEMPLATE = """
.version 8.0
.target sm_90
.address_size 64
{before}
.visible .entry test(.param .u64 input, .param .u64 output) .maxntid 64
{{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<8>, %thread, %index, %slot;
    .reg .b64 %d<8>, %from, %to;
    .shared .align 16 .b8 slots[1024];
    .local .align 8 .b8 depot[16];
    mov.u32 %thread, %tid.x;
    mov.u32 %index, %ctaid.x;
    mov.u32 %slot, %ntid.x;
    mad.lo.u32 %index, %index, %slot, %thread;
    ld.param.u64 %from, [input];
    ld.param.u64 %to, [output];
    mad.wide.u32 %from, %index, 32, %from;
    mad.wide.u32 %to, %index, 16, %to;
    mov.u32 %slot, slots;
    mad.lo.u32 %slot, %thread, 16, %slot;
    st.global.v2.b64 [%to], {{0, 0}};
    {body}
    ret;
}}
"""


def run(body, inputs=None, threads=64, blocks=1, before="", shared_bytes=0):
    """Each thread's output, as four int32. Its input is eight, which count up unless given."""
    with required(Target("cpu")):
        machine.library()
    kernel = assemble(Module(TEMPLATE.format(body=body, before=before)), "test", DEVICE.fuses)
    if inputs is None:
        inputs = torch.arange(8 * threads * blocks, dtype=torch.int32)
    output = torch.empty(threads * blocks, 4, dtype=torch.int32)
    arguments = [tensor.data_ptr().to_bytes(8, "little") for tensor in (inputs, output)]
    with DEVICE.call([inputs], [output]):
        DEVICE.launch(kernel, (blocks, 1, 1), (threads, 1, 1), arguments, shared_bytes)
    return output
