"""A block as one call: its matrix products, and the fused pass between them.

router.py     finds the call's plan, and sends it on
plan.py       all that is decided once for a kind of call
function.py   the autograd Function
passes.py     forward and backward, one tile of rows after another
products.py   one projection's products: a weight, and LoRA's low-rank terms
tiles.py      how many rows a tile has
onednn.py     a faster float32 product for some processors
autocast.py   the dtype of the products
sealed.py     the operators that keep a compiler from undoing `recompute`
"""
