"""Runs a kernel's PTX in NumPy, one thread block at a time, with its threads in lock step.

The Pallas interpreter sees no register layout, address or shuffle. This checks the code that has them.
It knows only the instructions that the kernel compiles to, and fails on any other.
"""

import operator
import re

import numpy as np

THREADS = 128
_SPACE_BITS = 40  # Buffer i lies at address i << 40. Buffer 0 is shared memory.
_TYPES = {"pred": np.uint8, "f16": np.float16, "f32": np.float32}
_TYPES |= {
    f"{kind}{bits}": np.dtype(f"{'i' if kind == 's' else 'u'}{bits // 8}")
    for kind in "bus"
    for bits in (16, 32, 64)
}
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bfe": lambda word, start, length: word << (32 - start - length) >> (32 - length),
}


def run(ptx, buffers, thread_blocks):
    """Run the listed thread blocks. The buffers are the kernel's parameters, and are written in place."""
    body = re.sub(r"//.*|^\s*\.(loc|pragma|reg|shared)\b.*", "", ptx[ptx.index("\n{") :], flags=re.MULTILINE)
    program, labels = [], {}
    for label, guard, opcode, operands in re.findall(r"(\$\w+):|(?:@(\S+)\s+)?([a-z][\w.:]+)([^;]*);", body):
        if label:
            labels[label] = len(program)
        else:
            parts = re.findall(r"\{[^}]*\}|[^,\s]+", operands)
            program.append((guard, opcode.split("."), parts))
    for index in thread_blocks:
        with np.errstate(all="ignore"):
            _ThreadBlock(buffers, index).run(program, labels)


class _ThreadBlock:
    def __init__(self, buffers, index):
        shared = np.full(2048, np.nan, np.float32)
        self.memory = [buffer.reshape(-1).view(np.uint32) for buffer in (shared, *buffers)]
        self.registers = {
            "%tid.x": np.arange(THREADS, dtype=np.uint64),
            "%ctaid.x": np.full(THREADS, index, np.uint64),
        }

    def run(self, program, labels):
        at = 0
        while program[at][1] != ["ret"]:
            (guard, (name, *suffixes), operands), at = program[at], at + 1
            if guard:
                (taken,) = set(self.get(guard.lstrip("!"), "pred") != guard.startswith("!"))
                if not taken:
                    continue
            if name == "bra":
                at = labels[operands[0]]
            elif name in ("ld", "st"):
                self.transfer(name, suffixes, *operands)
            elif name not in ("bar", "fence", "elect"):  # The elected thread is never used.
                self.put(operands[0], self.compute(name, suffixes, *operands[1:]))

    def get(self, operand, type):
        dtype = np.dtype(_TYPES[type])
        if operand.startswith("{"):
            low, high = (self.get(part, f"b{4 * dtype.itemsize}") for part in _members(operand))
            return np.stack([low, high], -1).view(dtype)[:, 0]
        if operand.startswith("%"):
            bits = self.registers[operand]
        elif "shmem" in operand:
            bits = np.zeros(THREADS, np.uint64)
        else:
            bits = np.full(
                THREADS,
                int(operand.replace("0f", "0x", operand.startswith("0f")).rstrip("U"), 0) % 2**64,
                np.uint64,
            )
        return (bits & 1 if type == "pred" else bits).astype(f"u{dtype.itemsize}").view(dtype)

    def put(self, operand, value):
        names = _members(operand)
        parts = np.ascontiguousarray(value).view(f"u{value.itemsize // len(names)}").reshape(THREADS, -1)
        self.registers.update(zip(names, parts.T.astype(np.uint64), strict=True))

    def compute(self, name, suffixes, *sources):
        type = suffixes[-1]
        if name == "selp":
            return np.where(self.get(sources[2], "pred"), *(self.get(source, type) for source in sources[:2]))
        values = [self.get(source, type) for source in sources]
        if name in ("mov", "cvta"):
            return values[0]
        if name == "cvt":
            return values[0].astype(_TYPES[suffixes[-2]])
        if name == "setp":
            return getattr(operator, suffixes[0])(*values)
        if name == "shfl":
            thread = np.arange(THREADS)
            return values[0][{"bfly": thread ^ values[1], "idx": thread // 32 * 32 + values[1]}[suffixes[1]]]
        if name == "prmt":
            assert len(suffixes) == 1 and not (values[2] & 0x8888).any()
            picks = values[2][:, None] >> np.uint32([0, 4, 8, 12]) & 7
            return np.take_along_axis(np.stack(values[:2], -1).view(np.uint8), picks, 1).view(np.uint32)[:, 0]
        if suffixes[0] in ("wide", "hi"):
            bits = int(type[1:])
            wide = [value.astype(_TYPES[f"{type[0]}{2 * bits}"]) for value in values[:2]]
            product = wide[0] * wide[1] + (
                self.get(sources[2], f"{type[0]}{2 * bits}") if name == "mad" else 0
            )
            return product if suffixes[0] == "wide" else (product >> bits).astype(_TYPES[type])
        result = _ARITHMETIC[name](*values)
        return result & 1 if type == "pred" else result

    def transfer(self, name, suffixes, *operands):
        registers, place = operands if name == "ld" else operands[::-1]
        base, _, offset = place.strip("[]").partition("+")
        if suffixes[0].startswith("param"):
            return self.put(
                registers, np.full(THREADS, int(base.rpartition("_")[2]) + 1 << _SPACE_BITS, np.uint64)
            )
        assert suffixes[-1] in ("b32", "f32", "u32")
        names, address = _members(registers), self.get(base, "s64") + int(offset or 0)
        assert not (address % (4 * len(names))).any(), "misaligned"
        (space,) = set(address >> _SPACE_BITS)
        assert (space == 0) == ("shared" in suffixes)
        for i, register in enumerate(names):
            words = address % (1 << _SPACE_BITS) // 4 + i
            if name == "ld":
                self.put(register, self.memory[space][words])
            else:
                self.memory[space][words] = self.get(register, "b32")
                assert (self.memory[space][words] == self.get(register, "b32")).all(), "threads disagree"


def _members(operand):
    return re.findall(r"[^{},\s]+", operand)
