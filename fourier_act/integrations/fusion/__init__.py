"""Runs the MLPs of another library's model as this library's blocks.

shapes.py       an MLP's layers, and the forward for each shape of MLP
equivalents.py  what runs in the place of the model's own activation
matching.py     finds the MLPs in a trace
assumptions.py  tells whether a trace shows all that a method does, and for how long
rewriting.py    the forward of such a method, with its MLPs fused
rebuilding.py   any other method runs its own code, and keeps one hidden tensor fewer
analysis.py     works out the fusion of one method
methods.py      gives a module its fused methods
planning.py     chooses the methods to fuse
migration.py    opens the fused modules that release 0.1 pickled
"""
