"""Turns a kernel's statements into the machine's instructions, with each call inlined."""

import math
import re
from array import array
from dataclasses import dataclass, field

import numpy

from ptx import fusion, machine
from ptx.opcodes import decode
from ptx.syntax import Unsupported, Variable

# In the order of SpecialRegister in machine/program.h. The carry flag is the machine's own.
DIMENSIONS = [f"%{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
SPECIAL_REGISTERS = ["_", "%laneid", *DIMENSIONS, "carry flag"]
SINK, CARRY = 0, len(SPECIAL_REGISTERS) - 1
ALL_LANES = "0xffffffff"
ALIASES = {"bra.uni": "bra", "call.uni": "call", "barrier.sync.aligned": "bar.sync"}

_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)(.*);", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")
_REGISTERS = re.compile(r"\.reg\s*\.(?:pred|[busf](?:8|16|32|64))\s(.*);", re.DOTALL)
_BOUND = re.compile(r"\.(maxntid|reqntid)\s+([\d\s,]+)")
_TUNING = re.compile(r"\.(minnctapersm|maxnreg)\s+\d+")


class Layout:
    """Gives addresses to the variables of one state space."""

    def __init__(self):
        self.size = 0

    def place(self, variable):
        address = -(-self.size // variable.alignment) * variable.alignment
        self.size = address + variable.size
        return address


@dataclass
class Kernel:
    name: str
    code: array = field(default_factory=lambda: array("i"))
    lines: list[str] = field(default_factory=list)  # the text of each instruction
    constants: dict[int, int] = field(default_factory=dict)  # by register
    registers: int = len(SPECIAL_REGISTERS)
    parameters: list[tuple[int, int]] = field(default_factory=list)  # the offset and size of each
    tables: list[numpy.ndarray] = field(default_factory=list)  # the global variables
    shared: Layout = field(default_factory=Layout)
    local: Layout = field(default_factory=Layout)
    thread_counts: range = range(1, 1025)


def assemble(module, name, fuses):
    """With `fuses`, as fusion.py says."""
    return _Assembler(module, name, fuses).kernel


@dataclass
class _Scope:
    """A pair of braces."""

    names: dict[str, int]  # the register of each name in sight; a variable's holds its address
    labels: dict[str, int] = field(default_factory=dict)
    jumps: list[tuple[int, str]] = field(default_factory=list)  # an instruction and its label
    hidden: dict[str, int | None] = field(default_factory=dict)  # what its names meant before

    def declare(self, name, register):
        self.hidden.setdefault(name, self.names.get(name))
        self.names[name] = register

    def forget(self):
        for name, register in self.hidden.items():
            if register is None:
                del self.names[name]
            else:
                self.names[name] = register


class _Assembler:
    def __init__(self, module, name, fuses):
        self.module, self.kernel, self.fuses = module, Kernel(name), fuses
        self.everywhere = {name: index for index, name in enumerate(SPECIAL_REGISTERS)}
        # A call's arguments are each thread's own, so they are kept in local memory.
        self.call_arguments = set()
        self.dynamic_shared = {}

        function, layout, names = module.function(name), Layout(), {}
        for parameter in function.parameters:
            address = layout.place(parameter)
            self.kernel.parameters.append((address, parameter.size))
            names[parameter.name] = self._constant(address)
        self._read_directives(function.directives)
        self._function(function, names)
        self._emit("exit;", "exit", [], names, (SINK, False))
        for register, variable in self.dynamic_shared.items():
            self.kernel.constants[register] = self.kernel.shared.place(variable)

    def _read_directives(self, text):
        for kind, sizes in _BOUND.findall(text):
            threads = math.prod(map(int, sizes.split(",")))
            self.kernel.thread_counts = range(1 if kind == "maxntid" else threads, threads + 1)
        if unknown := _TUNING.sub("", _BOUND.sub("", text)).strip():
            raise Unsupported(f"the directive {unknown}")

    def _function(self, function, names):
        """`ret` is a jump to the end."""
        scopes = [_Scope(names)]
        statements = fusion.fused(function.statements) if self.fuses else function.statements
        for statement in [*statements, "return:", "}"]:
            if statement == "{":
                scopes.append(_Scope(names))
            elif statement == "}":
                unresolved = self._close(scopes.pop())
                if scopes:
                    scopes[-1].jumps += unresolved
                elif unresolved:
                    raise Unsupported(f"the label {unresolved[0][1]}")
            elif statement[-1] == ":":
                scopes[-1].labels[statement[:-1]] = len(self.kernel.lines)
            elif statement[0] == ".":
                self._declare(statement, scopes[-1])
            else:
                self._instruction(statement, scopes[-1])

    def _close(self, scope):
        """Returns the jumps that leave the scope."""
        scope.forget()
        for index, label in scope.jumps:
            if label in scope.labels:
                self.kernel.code[(index + 1) * machine.INSTRUCTION_WORDS - 2] = scope.labels[label]
        return [jump for jump in scope.jumps if jump[1] not in scope.labels]

    def _declare(self, statement, scope):
        if match := _REGISTERS.fullmatch(statement):
            for declared in "".join(match[1].split()).split(","):
                stem, _, count = declared.rstrip(">").partition("<")
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    scope.declare(name, self._new_register())
        elif statement.startswith((".local", ".param")):
            variable = Variable.parse(statement)
            register = self._constant(self.kernel.local.place(variable))
            scope.declare(variable.name, register)
            if variable.space == "param":
                self.call_arguments.add(register)
        elif not statement.startswith((".pragma", ".shared")):  # The module knows shared variables.
            raise Unsupported(f"the directive {statement}")

    def _instruction(self, line, scope):
        if not (match := _INSTRUCTION.fullmatch(line)):
            raise Unsupported(f"the statement {line}")
        negated, predicate, opcode, rest = match.groups()
        opcode, operands = ALIASES.get(opcode, opcode), _OPERAND.findall("".join(rest.split()))
        guard = self._register(predicate, scope.names) if predicate else SINK, bool(negated)
        if opcode == "call" and not predicate:
            return self._call(operands, scope.names)
        if opcode in ("bra", "ret"):
            label = operands.pop() if opcode == "bra" else "return"
            scope.jumps.append((len(self.kernel.lines), label))
            opcode = "bra"
        elif "{" in rest and opcode.startswith("mov"):
            opcode = opcode.replace("mov", "unpack" if operands[0][0] == "{" else "pack")
        elif ".param" in opcode and self._is_call_argument(operands, scope.names):
            opcode = re.sub(r"\.param(::func)?", ".local", opcode)
        return self._emit(line, opcode, operands, scope.names, guard)

    def _is_call_argument(self, operands, names):
        bases = [each.strip("[]").partition("+")[0] for each in operands if each[0] == "["]
        return any(names.get(base) in self.call_arguments for base in bases)

    def _call(self, operands, names):
        """The callee's names for its results and parameters stand for the caller's variables."""
        results = operands.pop(0) if operands[0][0] == "(" else "()"
        callee = self.module.function(operands[0])
        actual = re.findall(r"[\w$]+", " ".join([results, *operands[1:]]))
        pairs = zip(callee.results + callee.parameters, actual, strict=True)
        self._function(callee, {formal.name: names[name] for formal, name in pairs})

    def _emit(self, line, text, operands, names, guard):
        opcode = decode(text)
        kinds = opcode.operands.rstrip("?")
        if opcode.operands.endswith("?") and len(operands) < len(kinds):
            kinds = kinds[:-1]
        if len(operands) != len(kinds):
            raise Unsupported(f"the operands of {line}")
        outputs, inputs, offsets = [], [], []
        for kind, operand in zip(kinds, operands, strict=True):
            parts = [operand]
            if kind == "[":
                base, _, offset = operand.strip("[]").partition("+")
                parts = [base]
                offsets.append(int(offset or "0", 0))
            elif kind == "p":
                parts = [*operand.split("|"), "_"][:2]
            elif kind in "DA":
                parts = operand.strip("{}").split(",")
                if len(parts) not in opcode.vector_lengths:
                    raise Unsupported(f"the operands of {line}")
            registers = outputs if kind in "dpD" else inputs
            registers += [self._register(part, names) for part in parts]

        if opcode.reads_carry or opcode.writes_carry:
            inputs.append(CARRY if opcode.reads_carry else self._register("0", names))
            outputs.append(CARRY if opcode.writes_carry else SINK)
        elif opcode.name.endswith("matrix"):
            inputs.append(self._register(ALL_LANES, names))
        elif opcode.name == "cp" and len(inputs) == 4 and re.match(r"%?p", operands[3]):
            raise Unsupported(f"the predicate that ignores the source in {line}")
        self.kernel.code.extend(machine.encode(opcode.modifiers, guard, outputs, inputs, offsets))
        self.kernel.lines.append(line)

    def _register(self, operand, names):
        if operand in names:
            return names[operand]
        if operand not in self.everywhere:
            variable = self.module.variables.get(operand)
            register = self._variable(variable) if variable else self._constant(_number(operand))
            self.everywhere[operand] = register
        return self.everywhere[operand]

    def _variable(self, variable):
        if variable.space != "shared":
            padded = numpy.zeros(variable.size + variable.alignment, numpy.uint8)
            table = padded[-padded.ctypes.data % variable.alignment :][: variable.size]
            table[: len(variable.initial)] = list(variable.initial)
            self.kernel.tables.append(table)
            return self._constant(table.ctypes.data)
        if variable.size:
            return self._constant(self.kernel.shared.place(variable))
        register = self._new_register()
        self.dynamic_shared[register] = variable  # It goes after all the others.
        return register

    def _constant(self, value):
        register = self._new_register()
        self.kernel.constants[register] = value % 2**64
        return register

    def _new_register(self):
        self.kernel.registers += 1
        return self.kernel.registers - 1


def _number(text):
    """A float is given by its bits, as in 0f3F800000."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][0-9a-fA-F]+)U?", text):
        return int(text.rstrip("U"), 0)
    raise Unsupported(f"the operand {text}")
