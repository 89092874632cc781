"""A block as one call: its matrix products, and the fused pass between them.

router.py     sends the call on
function.py   the autograd Function
sealed.py     the operators that keep a compiler from undoing `recompute`
passes.py     forward and backward, one tile of rows after another
tiles.py      how many rows a tile has
products.py   which of PyTorch's matrix products runs
"""
