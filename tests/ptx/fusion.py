"""Fuses multiplications with additions, as ptxas may where neither instruction names a rounding.

ptxas takes only some of those chances, and this takes them all.
"""

import re
from collections import Counter
from typing import NamedTuple

_DESTINATION = re.compile(r"(?:@\S+\s+)?[\w.:]+\s+(\{[^}]*\}|[^,;\[]+),")
_ARITHMETIC = re.compile(r"(mul|add|sub|neg|mov)((?:\.ftz)?\.[fb](?:32|64))\s+([^{]*);")


class _Product(NamedTuple):
    place: int  # of its multiplication
    factors: list[str]
    negated: bool = False


def fused(statements):
    """A function's statements, with an `fma` for each sum of a product."""
    targets = (match[1] for each in statements if (match := _DESTINATION.match(each)))
    writes = Counter(re.findall(r"[%\w$]+", " ".join(targets)))
    products, copies, result = {}, [], [[each] for each in statements]
    for place, statement in enumerate(statements):
        if not (match := _ARITHMETIC.fullmatch(statement)):
            continue
        name, kind = match[1], match[2]
        to, *operands = "".join(match[3].split()).split(",")
        known = [products.get(operand) for operand in operands]
        if name in ("add", "sub") and any(known):
            side = 0 if known[0] else 1
            product, addend = known[side], operands[1 - side]
            factors = []
            for factor in product.factors:
                if writes[factor] > 1:  # By now it may hold something else.
                    copies.append(f"%factor{len(copies)}")
                    result[product.place].append(f"mov.b{kind[-2:]} {copies[-1]}, {factor};")
                factors.append(copies[-1] if writes[factor] > 1 else factor)
            result[place] = []
            if product.negated != (name == "sub" and side == 1):
                result[place].append(f"neg{kind} %minus_factor, {factors[0]};")
                factors[0] = "%minus_factor"
            if name == "sub" and side == 0:
                result[place].append(f"neg{kind} %minus_addend, {addend};")
                addend = "%minus_addend"
            result[place].append(f"fma.rn{kind} {to}, {', '.join(factors)}, {addend};")
        elif writes[to] == 1 and name == "mul":
            products[to] = _Product(place, operands)
        elif writes[to] == 1 and name in ("neg", "mov") and known[0]:
            products[to] = known[0]._replace(negated=known[0].negated != (name == "neg"))
    declaration = f".reg .b64 {', '.join(['%minus_factor', '%minus_addend', *copies])};"
    return [declaration, *(each for group in result for each in group)]
