"""Runs the compiled PTX of both GPU backends on the CPU, and checks it as a sanitizer would.

    syntax.py, opcodes.py, assembler.py   turn the text of a kernel into instructions
    fusion.py                             fuses them as ptxas may, unless `DEVICE.fuses` is off
    machine/, machine.py                  run them, a warp at a time
    device.py                             is the GPU that the backends launch on
    cuda_backend.py, runtime.cpp          put the CUDA library's own host code on it
    triton_backend.py, driver.cpp         put Triton's own launcher on it

An instruction or a modifier that it does not know raises `Unsupported`. To add one, give its form
in opcodes.py, its meaning in machine/, and a case in test_instructions.py.

These raise `Fault`:

- an access that is out of bounds or misaligned, or a store to an input;
- a race in shared memory, or on a result or the workspace in global memory;
- a load with .nc of what the same launch has stored;
- a barrier, shuffle or other collective that some of its threads miss;
- shared memory that is touched before its cp.async is waited for;
- an undefined value that decides an address or a guard, or that is stored to global memory;
- a result that is left partly unwritten, and a block that does not end.

It does not see what else ptxas does to the PTX, a global store that races with an earlier load, or
anything about time.
"""
