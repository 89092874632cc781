"""Runs the MLPs of another library's model as this library's blocks.

shapes.py      an MLP's layers, and the forward for each shape of MLP
stand_ins.py   for an MLP among other code: that code runs, on stand-ins for the MLP's layers
methods.py     the fused method, which picks one of those two ways
matching.py    finds the MLPs in a trace
analysis.py    works out the fusion of one method
planning.py    chooses the methods to fuse
migration.py   opens the fused modules that release 0.1 pickled
"""
