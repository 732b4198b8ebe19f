"""PTX text to functions, which are lists of instructions."""

import re
from dataclasses import dataclass, field

from tests.support.ptx.errors import UnknownInstruction

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f32|f64|b?f16(x2)?|[su]16x2")
_NOISE = re.compile(r"//.*|^\s*\.(loc|file)\s.*", re.MULTILINE)
_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)(?P<directives>[^{;]*)\{"
)
_TABLE = re.compile(r"^\.(?:global|const) .*?\.b8 ([\w$]+)\[(\d+)\] = \{(.*?)\}", re.MULTILINE)
_LOCAL = re.compile(r"\.local .*?\.b8\s+(\w+)\[(\d+)\]")
_LABEL = re.compile(r"([\w$]+):(?!:)")
_INSTRUCTION = re.compile(r"(?:@(!?\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_NO_TARGET = ("st", "stmatrix", "cp", "bra", "bar", "barrier")


@dataclass(frozen=True, eq=False)
class Instruction:
    """`@guard opcode.modifiers.types targets, sources`. Vectors of operands are flattened."""

    text: str
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    targets: tuple[str, ...]
    sources: tuple[str, ...]  # an address is two: its base and its offset

    def allow(self, *known):
        """Raise if it has any other modifier."""
        if not set(self.modifiers) <= set(known):
            raise UnknownInstruction(self.text)


@dataclass(eq=False)
class Function:
    parameters: list[str]
    result: str | None
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


@dataclass
class Module:
    entry: Function
    threads: int  # in one program
    functions: dict[str, Function]
    tables: dict[str, bytes]  # constants in global memory
    locals: dict[str, int]  # the bytes of each array that every thread has of its own


def parse(ptx):
    text = _NOISE.sub("", ptx.partition(".section")[0])
    headers = list(_FUNCTION.finditer(text))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    functions = {
        header["name"]: _function(header, text[header.end() : end]) for header, end in zip(headers, ends)
    }
    (entry,) = (header for header in headers if header["kind"] == "entry")
    threads = int(re.search(r"\.reqntid (\d+)", entry["directives"])[1])
    tables = {
        name: bytes(map(int, values.split(","))).ljust(int(size), b"\0")
        for name, size, values in _TABLE.findall(text)
    }
    arrays = {name: int(size) for name, size in _LOCAL.findall(text)}
    return Module(functions[entry["name"]], threads, functions, tables, arrays)


def _function(header, body):
    names = lambda declarations: [each.split()[-1] for each in declarations.split(",") if each.strip()]
    function = Function(names(header["parameters"]), header["result"] and names(header["result"])[0])
    for statement in body.split(";"):
        statement = " ".join(statement.split()).lstrip("{} ")
        while label := _LABEL.match(statement):
            function.labels[label[1]] = len(function.instructions)
            statement = statement[label.end() :].lstrip("{} ")
        if statement and not statement.startswith("."):  # a register needs no declaration here
            function.instructions.append(_instruction(statement))
    return function


def _instruction(text):
    guard, name, rest = _INSTRUCTION.fullmatch(text).groups()
    opcode, *suffixes = name.split(".")
    types = tuple(filter(_TYPE.fullmatch, suffixes))
    modifiers = tuple(each for each in suffixes if each not in types)
    operands = [_flattened(each.strip()) for each in _OPERAND.findall(rest)]
    has_target = rest.startswith("(") if opcode == "call" else operands and opcode not in _NO_TARGET
    targets = operands.pop(0) if has_target else []
    sources = [each for operand in operands for each in operand]
    is_parameter = any(each.startswith("param") for each in modifiers)
    if opcode == "st" and is_parameter:  # parameters are kept as registers
        targets, sources = [_parameter(text, *sources[:2])], sources[2:]
    elif opcode == "ld" and is_parameter:
        sources = [_parameter(text, *sources)]
    if opcode in ("addc", "subc", "madc"):
        sources.append("%carry")
    if "cc" in modifiers:
        targets.append("%carry")
    return Instruction(text, guard, opcode, modifiers, types, tuple(targets), tuple(sources))


def _flattened(operand):
    if operand.startswith("["):
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        return [base, offset or "0"]
    return re.findall(r"[^\s,|{}()]+", operand)


def _parameter(text, name, offset):
    if int(offset):
        raise UnknownInstruction(text)
    return name
