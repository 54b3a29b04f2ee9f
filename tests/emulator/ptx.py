"""PTX as C, one statement an instruction, as the PTX ISA defines it. An unknown one is an error."""

import re

_BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}
_INTEGER = {
    "mov": "{0}",
    "cvta": "{0}",
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "mad": "{0} * {1} + {2}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
}
_FLOAT = {
    "mov": "{0}",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sqrt": "sqrtf({0})",
    "rcp": "1 / {0}",
    "ex2": "exp2f({0})",
    "fma": "fmaf({0}, {1}, {2})",
    "min": "fminf({0}, {1})",
    "max": "fmaxf({0}, {1})",
}
_SPACES = ("global", "shared", "shared::cluster")
_C_TYPES = {"u": "uint{}_t", "b": "uint{}_t", "s": "int{}_t"}


def translate(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    entries = re.findall(r"\.entry (\w+)\((.*?)\)\s*\.maxntid (\d+).*?\n\{\n(.*?)\n\}", ptx, re.DOTALL)
    return "\n".join(['#include <math.h>\n#include "machine.h"', *(_Kernel(*e).source for e in entries)])


class _Kernel:
    def __init__(self, name, parameters, threads, body):
        self.parameters = re.findall(rf"{name}_param_\d+", parameters)
        arrays = re.findall(r"\.shared .*? (\w+)\[(\d+)\]", body)
        self.shared = {array: f"({i + 1} * SHARED_SPACING)" for i, (array, _) in enumerate(arrays)}
        registers = {register[1:] for register in re.findall(r"%[a-z]+\d+", body)}
        lines = [f"Register {', '.join(sorted(registers))};"]
        for self.site, line in enumerate(re.findall(r"\$\w+:|[^;\s][^;]*;", body)):
            if line.endswith(":"):
                lines.append(f"{line[1:]};")
            elif not line.startswith("."):
                lines.append(self.statement(line))
        sizes = ", ".join(size for _, size in arrays)
        self.source = "\n".join([f"static void {name}(void** arguments) {{", *lines, "}"])
        self.source += f"\nconst Entry {name}_entry = {{{name}, {threads}, {{{sizes}}}}};"

    def statement(self, line):
        negated, guard, code, rest = re.match(r"(?:@(!?)%(\w+)\s+)?(\S+)\s*(.*);", line, re.DOTALL).groups()
        text = self.instruction(*code.split("."), operands=re.findall(r"\{.*?\}|[^,\s]+", rest))
        return f"if ({negated}{guard}.pred) {{ {text} }}" if guard else text

    def read(self, operand, kind):
        if operand.endswith(".x") or operand.startswith("%cluster_"):
            return f"position.{operand[1:].removesuffix('.x')}"
        if operand.startswith("%"):
            return f"{operand[1:]}.{kind}"
        number = self.shared.get(operand) or re.sub("^0[fF]", "0x", operand) + "ull"
        return f"(Register){{{number}}}.{kind}"

    def write(self, register, kind, value):
        """An integer is extended to the whole register, as a load or a conversion to a wider one must be."""
        if kind in ("f32", "pred"):
            return f"{register[1:]}.{kind} = {f'({value}) & 1' if kind == 'pred' else value};"
        return f"{register[1:]}.u64 = ({_C_TYPES[kind[0]].format(kind[1:])})({value});"

    def instruction(self, name, *modifiers, operands):
        kind = modifiers[-1] if modifiers else ""
        if name in ("ret", "bra", "bar"):
            return {"ret": "return;", "bar": f"barrier({self.site});"}.get(name) or f"goto {operands[0][1:]};"
        if (name, *modifiers[:2]) == ("barrier", "cluster", "arrive"):
            return f"cluster_arrive({'relaxed' not in modifiers:d});"
        if (name, *modifiers[:2]) == ("barrier", "cluster", "wait"):
            return f"cluster_wait({self.site});"
        if name in ("ld", "st"):
            return self.transfer(name == "st", modifiers, *(operands if name == "ld" else operands[::-1]))
        result, *sources = operands
        if "{" in result:  # Unpacks halves.
            halves, bits = re.findall(r"[^{},\s]+", result), int(kind[1:]) // 2
            whole = self.read(sources[0], kind)
            pairs = [(half, i * bits) for i, half in enumerate(halves) if half != "_"]
            return " ".join(self.write(half, f"b{bits}", f"{whole} >> {shift}") for half, shift in pairs)
        if "{" in sources[0]:  # Packs them.
            bits = int(kind[1:]) // 2
            low, high = (self.read(half, f"b{bits}") for half in re.findall(r"[^{},\s]+", sources[0]))
            return self.write(result, kind, f"(uint64_t){high} << {bits} | {low}")
        kind, value = self.value(name, modifiers, sources)
        return self.write(result.partition("|")[0], kind, value)

    def value(self, name, modifiers, sources):
        """The type and the C expression of a result."""
        kind = modifiers[-1]
        a, b, *_ = values = [*(self.read(source, kind) for source in sources), None]
        if name == "mapa":
            return kind, f"map_to_rank({a}, {b})"
        if name == "fma" and kind.endswith("x2"):
            return "b32", f"fma_{kind}({', '.join(self.read(source, 'b32') for source in sources)})"
        if name == "shfl":
            assert "bfly" in modifiers
            return kind, f"exchange({self.site}, {a}, {b})"
        if name == "cvt" and modifiers[-2].endswith("x2"):  # The first operand goes to the upper half.
            bits = {"f16x2": "float16_bits", "bf16x2": "bfloat16_bits"}[modifiers[-2]]
            return "b32", f"{bits}({a}) << 16 | {bits}({b})"
        if name == "cvt":
            return modifiers[-2], a
        if name == "setp":
            assert len(sources) == 2
            return "pred", _comparison(modifiers[0], kind, a, b)
        if name == "selp":
            return kind, f"{self.read(sources[2], 'pred')} ? {a} : {b}"
        if name in ("shl", "shr"):  # Unlike in C, a shift may be as long as the value.
            by = self.read(sources[1], "u32")
            return kind, f"(__int128){a} {'<<' if name == 'shl' else '>>'} ({by} < 64 ? {by} : 64)"
        if name == "bfe":
            assert kind[0] == "u"
            start, length = (self.read(source, "u32") for source in sources[1:])
            return kind, f"{a} >> {start} & ((1ull << {length}) - 1)"
        if name == "bfi":
            start, length = (self.read(source, "u32") for source in sources[2:])
            mask = f"(((1ull << {length}) - 1) << {start})"
            return kind, f"({b} & ~{mask}) | ({a} << {start} & {mask})"
        if "wide" in modifiers:
            wide = f"{kind[0]}{2 * int(kind[1:])}"
            return wide, f"(__int128){a} * {b}" + (
                f" + {self.read(sources[2], wide)}" if name == "mad" else ""
            )
        if "hi" in modifiers:
            assert name == "mul"
            return kind, f"(__int128){a} * {b} >> {kind[1:]}"
        if name in _BINARY:
            return kind, f"{a} {_BINARY[name]} {b}"
        value = (_FLOAT if kind == "f32" else _INTEGER)[name].format(*values)
        return kind, f"approximate({value})" if "approx" in modifiers else value

    def transfer(self, writes, modifiers, registers, place):
        kind, registers = modifiers[-1], re.findall(r"[^{},\s]+", registers)
        base, _, offset = place[1:-1].partition("+")
        if "param" in modifiers:
            return self.write(registers[0], kind, f"*(uint64_t*)arguments[{self.parameters.index(base)}]")
        (space,) = (each.removeprefix("shared::") for each in modifiers if each in _SPACES)
        element = "float" if kind == "f32" else _C_TYPES[kind[0]].format(kind[1:])
        address = f"{self.read(base, 'u64')} + {offset or 0}"
        size = f"{len(registers)} * sizeof({element})"
        moves = (
            f"at[{i}] = {self.read(register, kind)};" if writes else self.write(register, kind, f"at[{i}]")
            for i, register in enumerate(registers)
            if register != "_"
        )
        memory = f"{space}_memory({self.site}, {address}, {size}, {writes:d})"
        return f"{{ {element}* at = {memory}; {' '.join(moves)} }}"


def _comparison(relation, kind, a, b):
    """On floats a plain relation is false for NaN, and one that ends in "u" is true."""
    if relation in _OPPOSITES:
        return f"!({_comparison(_OPPOSITES[relation], kind, a, b)})"
    if relation in ("nan", "num"):
        return f"{'!' * (relation == 'num')}isunordered({a}, {b})"
    return (
        f"islessgreater({a}, {b})" if (relation, kind) == ("ne", "f32") else f"{a} {_RELATIONS[relation]} {b}"
    )
