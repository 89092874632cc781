"""How a patched method runs. An MLP runs as a block, and everything else runs its own code.

planning.py     decides how each activation is to run, and asks that of the methods around it
patched.py      the subclass that a patched module gets, its way through a call, and its pickle
reading.py      runs a method once on stand-ins, and notes all that it reads
parsing.py      turns what was read into stages, or refuses it
stages.py       those stages: blocks, and the layers around them
equivalents.py  what runs in the place of the model's own activation
rebuilding.py   around any other method, rebuilds an activation's output in backward
rewriting.py    the forward in which a named patch has replaced a function call
assumptions.py  whether such a forward can be written, and for how long it holds
"""
