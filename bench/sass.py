"""Follows one thread through a kernel's machine code for sm_90, to list what its warp issues.

Only addresses, counts and conditions are computed, from the launch's own parameters. Whatever comes
of the data is unknown, and a branch on it takes the shorter way, which leaves out rare corrections.
"""

import operator
import re
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import networkx

WORD, INSTRUCTION_BYTES, PARAMETERS_AT = 2**32, 16, 0x210
LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?(\S+)\s*(.*?)\s*;")
PREDICATE, REGISTER = re.compile(r"!?U?P[\dT]"), re.compile(r"(U?R)(\d+)")
CONSTANT = re.compile(r"c\[0x0\]\[(.*)\]")
# These write no register, and those write data.
SILENT = re.compile(r"ST[GSL]|LDGSTS|\w*BAR|BSSY|BSYNC|BREAK|WARPSYNC|ENDCOLLECTIVE|NOP|YIELD")
OF_DATA = re.compile(r"[FDH]\w+|LD[GSL]|SHFL|MUFU|I2FP?")
RELATIONS = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


class Instruction(NamedTuple):
    guard: str
    name: str  # That of a uniform instruction has lost its U.
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]

    @property
    def target(self) -> int:
        return int(self.operands[-1].split()[-1], 16) // INSTRUCTION_BYTES


class Unknown(Exception):
    """An operand depends on the data."""


def _signed(word: int) -> int:
    return word - WORD if word >= WORD // 2 else word


def _table(lookup: int, a: int, b: int, c: int) -> int:
    """Each bit of the result is that of `lookup` whose index is made of the operands' bits."""
    terms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8))
    return sum(term % WORD for i, term in enumerate(terms) if lookup >> i & 1)


class Thread:
    """The first thread of a warp of the first block. The others are taken to go its way."""

    def __init__(self, index: int, threads: int, parameters: bytes) -> None:
        self.constants = struct.pack("3I", threads, 1, 1).ljust(PARAMETERS_AT, b"\0") + parameters
        self.known = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1, "SR_TID.X": index}
        self.known |= dict.fromkeys(("SR_CTAID.X", "SR_CgaCtaId", "SR_LANEID", "SR_SWINHI"), 0)

    def read(self, operand: str, words: int = 1) -> int:
        """A negated word is 2^32 less the word, so that a sum has the right carry."""
        if operand[0] == "!":
            return 1 - self.read(operand[1:])
        if operand[0] in "-~":
            return WORD**words - self.read(operand[1:], words) - (operand[0] == "~")
        if operand.startswith("0x"):
            return int(operand, 16)
        if match := CONSTANT.fullmatch(operand):
            at = sum(map(self.read, match[1].split("+"))) % WORD
            return int.from_bytes(self.constants[at : at + 4 * words], "little")
        try:
            return sum(self.known[name] << 32 * i for i, name in enumerate(_span(operand, words)))
        except KeyError:
            raise Unknown from None

    def write(self, operand: str, value: int | None, words: int = 1) -> None:
        for i, name in enumerate(() if operand[-1] in "ZT" else _span(operand, words)):
            if value is None:
                self.known.pop(name, None)
            else:
                self.known[name] = (value >> 32 * i) % WORD

    def holds(self, *conditions: str) -> bool | None:
        try:
            return all(map(self.read, conditions))
        except Unknown:
            return None

    def execute(self, instruction: Instruction, certain: bool) -> None:
        _, name, modifiers, operands = instruction
        if name == "R2P":
            source, _, byte = operands[1].partition(".B")
            word = self.known.get(source) if certain else None
            for i in range(7):
                if self.read(operands[2]) >> i & 1:
                    self.write(f"P{i}", word and word >> 8 * int(byte or 0) + i & 1)
            return
        count = 1 + (name in ("LOP3", "SHFL") and bool(PREDICATE.fullmatch(operands[0])))
        while count < len(operands) - 1 and PREDICATE.fullmatch(operands[count]):
            count += 1
        count = 2 if name == "PLOP3" else count
        wide = name[0] == "D" or name == "CS2R" or {"64", "WIDE"} & {*modifiers}
        words = 4 if "128" in modifiers else 2 if wide or modifiers[:1] == ("F64",) else 1
        try:
            results = self._results(name, modifiers, operands[count:], words) if certain else ()
        except Unknown:
            results = ()
        if name == "LOP3" and count == 1:
            results = results[1:]
        for operand, result in zip(operands[:count], [*results, None, None, None], strict=False):
            self.write(operand, result, words)

    def _results(
        self, name: str, modifiers: Sequence[str], sources: Sequence[str], words: int
    ) -> Sequence[int]:
        has = modifiers.__contains__
        if name in ("MOV", "LDC", "S2R", "S2UR", "CS2R", "R2UR", "VOTE", "VOTEU"):
            return [self.read(sources[0], words) % (256 if has("U8") else WORD**words)]
        if name == "HFMA2" and sources[:2] == ("-RZ", "RZ"):  # It loads a constant.
            return struct.unpack("I", struct.pack("2e", float(sources[3]), float(sources[2])))
        if name == "P2R":
            chosen = self.read(sources[2])
            return [sum(self.read(f"P{i}") << i for i in range(7) if chosen >> i & 1)]
        # A division of integers starts from the float reciprocal of the divisor.
        if name == "I2F" and has("RP"):
            return struct.unpack("I", struct.pack("f", self.read(sources[0], 1 + has("U64"))))
        if (name == "MUFU" and has("RCP")) or name == "F2I":
            [x] = struct.unpack("f", struct.pack("I", self.read(sources[0].strip("-|"))))
            if name == "F2I":
                return [int(x)]
            return struct.unpack("I", struct.pack("f", 1 / x)) if x >= 1 else ()
        if OF_DATA.fullmatch(name) and name != "FLO":
            return ()

        long = name == "IMAD" and (has("WIDE") or has("HI"))
        raw = [self.read(each, 2 if long and i == 2 else 1) for i, each in enumerate(sources)]
        a, b, c, *_ = *raw, 0, 0
        typed = [each % WORD if has("U32") else _signed(each % WORD) for each in raw]
        match name:
            case "IADD3" | "VIADD":
                return sum(raw), sum(raw) >= WORD, sum(raw) >= 2 * WORD
            case "IMAD":
                total = typed[0] * typed[1] + sum(raw[2:])
                return total >> 32 * has("HI"), total >= WORD ** (1 + long)
            case "LEA":
                carry, shift = raw[-1] * has("X"), raw[-1 - has("X")]
                pair = _signed(a) if has("SX32") else a + c * WORD * has("HI")
                total = (pair << shift >> 32 * has("HI")) % WORD + b + carry
                return total, total >= WORD
            case "SHF":
                pair = a + WORD * (_signed(c) if has("S32") or has("S64") else c)
                shift = b % 32 if has("W") else min(b, 64 if has("U64") or has("S64") else 32)
                return [(pair << shift if has("L") else pair >> shift) >> 32 * has("HI")]
            case "LOP3":
                return bool(bits := _table(raw[3], a, b, c)), bits
            case "PLOP3":
                return [_table(lookup, a, b, c) & 1 for lookup in raw[3:]]
            case "ISETP":
                holds = raw[3] if has("EX") and a == b else RELATIONS[modifiers[0]](*typed[:2])
                join = operator.or_ if has("OR") else operator.xor if has("XOR") else operator.and_
                return join(holds, c), join(not holds, c)
            case "SEL":
                return [a if c else b]
            case "VIMNMX":
                return [(min if c else max)(typed[:2])]
            case "VIADDMNMX":
                return [(min if raw[3] else max)(typed[0] + typed[1], typed[2])]
            case "SGXT":
                low = a % 2**b
                return [low if has("U32") else low - (low >> b - 1 << b)]
            case "IABS":
                return [abs(typed[0])]
            case "PRMT":
                return [
                    sum(((a + c * WORD) >> 8 * (b >> 4 * i & 7) & 255) << 8 * i for i in range(4))
                ]
        raise NotImplementedError(f"the instruction {'.'.join([name, *modifiers])}")


def _span(operand: str, words: int) -> list[str]:
    if words > 1 and (match := REGISTER.fullmatch(operand)):
        return [f"{match[1]}{int(match[2]) + i}" for i in range(words)]
    return [operand]


class Program:
    def __init__(self, listing: str) -> None:
        self.code = []
        for guard, opcode, operands in LINE.findall(listing.replace(".reuse", "")):
            name, *modifiers = opcode.removeprefix("U").split(".")
            parts = tuple(operands.split(", "))
            self.code.append(Instruction(guard or "PT", name, tuple(modifiers), parts))

    @cached_property
    def _distances(self) -> dict[int, int]:
        """From each instruction to the end of its function."""
        backwards = networkx.DiGraph()
        for at, each in enumerate(self.code):
            if each.name in ("BRA", "EXIT", "RET"):
                backwards.add_edge(each.target if each.name == "BRA" else -1, at)
            if each.name not in ("BRA", "EXIT", "RET") or each.guard != "PT" or each.operands[1:]:
                backwards.add_edge(at + 1, at)
        return dict(networkx.shortest_path_length(backwards, -1))

    def issued(self, thread: Thread) -> Iterator[Instruction]:
        """An instruction takes its slot even where its guard is false."""
        at, returns = 0, []
        while True:
            yield (each := self.code[at])
            at, taken = at + 1, thread.holds(each.guard)
            if each.name == "BRA":
                taken = "DIV" not in each.modifiers and thread.holds(
                    each.guard, *each.operands[:-1]
                )
                if taken is None:
                    taken = self._distances[each.target] < self._distances[at]
                at = each.target if taken else at
            elif each.name == "CALL":
                if taken:
                    returns.append(at)
                    at = each.target
            elif each.name == "RET":
                at = returns.pop() if taken else at
            elif each.name == "EXIT":
                if taken:
                    return
            elif taken is not False and not SILENT.fullmatch(each.name):
                thread.execute(each, certain=bool(taken))
