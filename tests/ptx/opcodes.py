"""The forms of each instruction that the machine runs, after the syntax in the PTX ISA."""

import re
from functools import cache
from typing import NamedTuple

from ptx import machine
from ptx.syntax import Unsupported

INTEGER = r"\.[us](16|32|64)"
BITS = r"\.b(16|32|64)"
WORD = r"\.([bus](16|32|64)|f32|f64)"
HALF = r"\.b?f16(x2)?"
ROUND = r"\.r[nzmp]"
INTEGRAL = r"\.r[nzmp]i"
FTZ, SAT = r"(\.ftz)?", r"(\.sat)?"
ANY_INTEGER = r"\.[us](8|16|32|64)"
ORDERED = r"\.(eq|ne|lt|le|gt|ge)"
FLOAT_COMPARISON = rf"({ORDERED}u?|\.num|\.nan)"
SHARED = r"\.shared(::cta)?"
SPACE = rf"(\.global|\.local|\.const|\.param(::entry|::func)?|{SHARED})"
# These steer caches, and change no result.
HINT = r"\.(ca|cg|cs|lu|cv|wb|wt|L1::(evict_(normal|first|last)|no_allocate)|L2::(64|128|256)B)"
ELEMENTS = r"((\.v[24])?\.([bus](8|16|32)|f32)|(\.v2)?\.[busf]64)"
MATRICES = rf"\.sync\.aligned\.m8n8\.x[124](\.trans)?{SHARED}\.b16"

# Each form's operands, in order. `d` is a destination, `p` one with an optional second after a `|`,
# `a` a source and `[` an address. `D` and `A` are vectors of them. `?` makes the last one optional.
FORMS = {
    rf"(add|sub|div|rem|min|max|mul\.(lo|hi)){INTEGER}": "daa",
    r"mul\.wide\.[us](16|32)": "daa",
    rf"mad\.(lo|hi){INTEGER}|mad\.wide\.[us](16|32)": "daaa",
    r"(neg|abs)\.s(16|32|64)": "da",
    r"((add|sub)\.cc|(addc|subc)(\.cc)?)\.u(32|64)": "daa",
    r"(mad\.(lo|hi)\.cc|madc\.(lo|hi)(\.cc)?)\.u(32|64)": "daaa",
    rf"(and|or|xor)({BITS}|\.pred)|shl{BITS}|shr({BITS}|{INTEGER})": "daa",
    rf"not({BITS}|\.pred)|(clz|popc)\.b(32|64)|mov({WORD}|\.pred)": "da",
    r"pack\.b(32|64)": "dA",
    r"unpack\.b(32|64)": "Da",
    rf"bfe\.[us](32|64)|prmt\.b32|shf\.[lr]\.(wrap|clamp)\.b32|selp{WORD}": "daaa",
    r"bfi\.b(32|64)|lop3\.b32": "daaaa",
    rf"setp({ORDERED}{INTEGER}|\.(lo|ls|hi|hs)\.u(16|32|64)|\.(eq|ne){BITS})": "daa",
    rf"setp{FLOAT_COMPARISON}({FTZ}\.f32|\.f64|\.b?f16)": "daa",
    rf"setp{FLOAT_COMPARISON}\.b?f16x2": "paa",
    rf"(add|sub|mul)(({ROUND})?({FTZ}{SAT}\.f32|\.f64)|(\.rn)?{HALF})": "daa",
    rf"fma{ROUND}({FTZ}{SAT}\.f32|\.f64)": "daaa",
    rf"div{ROUND}({FTZ}\.f32|\.f64)|div\.(approx|full){FTZ}\.f32|copysign\.f(32|64)": "daa",
    rf"(rcp|sqrt){ROUND}({FTZ}\.f32|\.f64)|(neg|abs)({FTZ}\.f32|\.f64|{HALF})": "da",
    rf"(min|max)({FTZ}(\.NaN)?(\.xorsign\.abs)?\.f32|\.f64|(\.NaN)?{HALF})": "daa",
    rf"(rcp|sqrt|rsqrt|ex2|lg2|sin|cos)\.approx{FTZ}\.f32|tanh\.approx\.f32": "da",
    r"(rcp|rsqrt)\.approx\.ftz\.f64": "da",
    rf"cvt{ANY_INTEGER}{ANY_INTEGER}|cvt{ROUND}\.f(32|64){ANY_INTEGER}": "da",
    rf"cvt{INTEGRAL}({FTZ}{ANY_INTEGER}\.f32|{ANY_INTEGER}\.f64|\.f64\.f64)": "da",
    rf"cvt({INTEGRAL})?{FTZ}{SAT}\.f32\.f32|cvt{FTZ}\.f64\.f32|cvt{ROUND}{FTZ}\.f32\.f64": "da",
    r"cvt\.f(32|64)\.b?f16|cvt\.rn\.b?f16\.f(32|64)": "da",
    r"cvt\.rn\.b?f16x2\.f32": "daa",
    rf"cvta(\.to)?{SPACE}\.u64": "da",
    rf"ld(\.global({HINT})?\.nc|{SPACE})?({HINT})*{ELEMENTS}": "D[",
    rf"st{SPACE}?({HINT})*{ELEMENTS}": "[A",
    rf"cp\.async\.c[ag]{SHARED}\.global({HINT})?": "[[aa?",
    r"cp\.async\.(commit_group|wait_all)|exit": "",
    r"cp\.async\.wait_group|bar(\.warp)?\.sync": "a",
    r"shfl\.sync\.(up|down|bfly|idx)\.b32": "paaaa",
    r"vote\.sync\.((any|all)\.pred|ballot\.b32)": "daa",
    r"redux\.sync\.((add|min|max)\.[us]32|(and|or|xor)\.b32)": "daa",
    rf"ldmatrix{MATRICES}": "D[",
    rf"stmatrix{MATRICES}": "[A",
    r"bra": "",
}

LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
RELATIONS = {"lt": LESS, "eq": EQUAL, "gt": GREATER}
RELATIONS |= {"le": LESS | EQUAL, "ge": GREATER | EQUAL, "ne": LESS | GREATER}
RELATIONS |= {f"{name}u": relations | UNORDERED for name, relations in RELATIONS.items()}
RELATIONS |= {"lo": LESS, "ls": LESS | EQUAL, "hi": GREATER, "hs": GREATER | EQUAL}
RELATIONS |= {"num": LESS | EQUAL | GREATER, "nan": UNORDERED}
ROUNDINGS = {"rn": 0, "rz": 1, "rm": 2, "rp": 3}
# Constant memory is global memory that nothing writes.
SPACES = {"global": 1, "const": 1, "shared": 2, "local": 3, "param": 4}
CARRYING = {"add": "addc", "sub": "subc", "mad": "madc"}


class Opcode(NamedTuple):
    name: str
    modifiers: tuple[int, ...]  # the fields of Modifiers in machine/program.h
    operands: str
    vector_lengths: tuple[int, ...]
    reads_carry: bool
    writes_carry: bool


@cache
def decode(text):
    """Moves the modifiers into fields. The words that are left name the machine's operation."""
    operands = next((each for form, each in FORMS.items() if re.fullmatch(form, text)), None)
    if operands is None:
        raise Unsupported(f"the instruction {text}")
    name, *words = re.sub(rf"{HINT}\b|::\w+", "", text).split(".")

    def take(choices):
        found = [word for word in words if word in choices]
        words[:] = [word for word in words if word not in found]
        return found[0] if found else ""

    types = [word for word in words if re.fullmatch(r"[busf]\d+", word)] + ["b0", "b0"]
    described = [field for each in types[:2] for field in (int(each[1:]), each[0] == "s")]
    space = SPACES.get(take(SPACES), 0)
    rounding = take([*ROUNDINGS, *(f"{each}i" for each in ROUNDINGS)])
    modes = ROUNDINGS.get(rounding[:2], 0), "i" in rounding
    flush, saturate, non_coherent = (bool(take([flag])) for flag in ("ftz", "sat", "nc"))
    relations = RELATIONS[take(RELATIONS)] if name == "setp" else 0
    length = int(take(["v2", "v4", "x1", "x2", "x4"])[1:] or 1)
    reads_carry, writes_carry = name in CARRYING.values(), bool(take(["cc"]))

    if writes_carry:
        name = CARRYING.get(name, name)
    elif name == "cvt":
        words = ["integer" if word[0] in "us" else word for word in words]
    elif name in ("ld", "st", "ldmatrix", "stmatrix"):
        words = [word for word in words if word == "trans"]
    operation = machine.operations()[".".join([name, *words])]
    modifiers = operation, *described, space, *modes, flush, saturate, relations, non_coherent
    lengths = (2, 4) if name.endswith("pack") else (length,)
    return Opcode(name, modifiers, operands, lengths, reads_carry, writes_carry)
