"""The path of every call.

router.py       checks an activation's call, and sends it on
blocks/         the same for a block, and its autograd Function
dispatch.py     picks a direct call of a backend, a registered operator or the plain formula
activate.py     the activations' autograd Function
registered.py   the operators through which tracers see the kernels
compiled.py     what torch.compile records, and when Inductor gets the formula
"""
