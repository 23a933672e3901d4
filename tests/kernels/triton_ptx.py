"""Runs compiled PTX on the CPU, so that a test sees what the compiler made of a kernel and not only its source.

The threads of a block run in lockstep, as NumPy vectors, and asynchronous copies land at once. So this shows wrong
arithmetic, layouts and masks, and accesses that are misaligned or outside every tensor. It does not show races or time.
It knows only the instructions that these kernels use, as the PTX manual defines them.
"""

import ctypes
import operator
import re

import numpy as np

_TYPES = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    "f16": np.dtype("f2"),
    "f32": np.dtype("f4"),
    "pred": np.dtype("u1"),
}
_NO_EFFECT = re.compile(r"bar\.|barrier\.|fence\.|cp\.async\.(commit|wait)|wgmma\.(fence|commit|wait)")
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.fmin,
    "max": np.fmax,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype("f8") * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
}
_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


class UnknownInstructionError(Exception):
    pass


def run(ptx, programs, threads, shared_bytes, parameters, regions):
    """`regions` are the (first, end) addresses that the kernel may touch."""
    code, labels = _parse(ptx)
    with np.errstate(all="ignore"):
        for program in range(programs):
            _Block(program, threads, shared_bytes, parameters, regions).run(code, labels)


def _parse(ptx):
    body = re.sub(r"//.*|^\s*\.(loc|pragma|reg)\b.*", "", ptx[ptx.index(".reqntid") :], flags=re.M)
    body = body[body.index("{") + 1 : body.index("$L__func_end")]
    code, labels = [], {}
    for statement in body.split(";")[:-1]:
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"(\$\w+):\s*", statement):
            labels[label[1]], statement = len(code), statement[label.end() :].lstrip("{} \t\n")
        guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.S).groups()
        if not _NO_EFFECT.match(name):
            operands = re.findall(r"\{[^}]*\}|[^,]+", re.sub(r"\s", "", rest))
            code.append((guard, name.split("."), [o[1:-1].split(",") if o[0] == "{" else o for o in operands]))
    return code, labels


def _from_half(bits, kind):
    bits = bits.astype("u2")
    return bits.view("f2").astype("f4") if kind == "f16" else (bits.astype("u4") << 16).view("f4")


def _to_half(values, kind):
    if kind == "f16":
        return values.astype("f2").view("u2")
    bits = values.view("u4")
    return np.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF).astype("u2")


def _operand_values(words, kind):
    """What the 32-bit words of a matrix operand hold: one TF32 value each, or two 16-bit ones."""
    words = np.ascontiguousarray(words, "u4")
    return (words & 0xFFFFE000).view("f4") if kind == "tf32" else _from_half(words.view("u2"), kind)


class _Block:
    def __init__(self, program, threads, shared_bytes, parameters, regions):
        self.threads, self.parameters = threads, parameters
        self.regions = np.array(sorted(regions), "u8")
        self.thread = np.arange(threads)
        self.shared = np.full(shared_bytes, 0xFF, "u1")  # NaN until it is written
        self.registers = {"%tid.x": self.thread.astype("u8"), "%ctaid.x": np.full(threads, program, "u8")}
        self.active = self.everyone = np.ones(threads, bool)

    def run(self, code, labels):
        at = 0
        while True:
            guard, (name, *modifiers), operands = code[at]
            at += 1
            self.active = self.everyone if guard is None else self.get(guard, "pred").astype(bool)
            if name == "ret":
                return
            if name == "bra":
                if self.active.any() != self.active.all():
                    raise UnknownInstructionError("a branch that only some threads take")
                at = labels[operands[0]] if self.active[0] else at
            elif name in _ARITHMETIC:
                self.arithmetic(name, modifiers, *operands)
            elif hasattr(self, f"op_{name}"):
                getattr(self, f"op_{name}")(modifiers, *operands)
            else:
                raise UnknownInstructionError(".".join([name, *modifiers]))

    def get(self, operand, kind):
        if kind in ("bf16", "f16"):
            return _from_half(self.get(operand, "b16"), kind)
        if operand[0] == "!":
            return self.get(operand[1:], kind) ^ 1
        if operand[0] == "%":
            bits = self.registers.get(operand, self.everyone * np.uint64(2**64 - 1))
        else:
            number = 0 if operand == "global_smem" else int(operand.replace("0f", "0x").rstrip("U"), 0)
            bits = np.full(self.threads, number % 2**64, "u8")
        if kind not in _TYPES:
            raise UnknownInstructionError(kind)
        return (
            bits.astype(f"u{_TYPES[kind].itemsize}").view(_TYPES[kind]) if kind != "pred" else (bits & 1).astype("u1")
        )

    def put(self, register, values):
        bits = (values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values).astype("u8")
        if self.active is not self.everyone:
            bits = np.where(self.active, bits, self.get(register, "b64"))
        self.registers[register] = bits

    def arithmetic(self, name, modifiers, result, *operands):
        kind = out = modifiers[-1]
        if "wide" in modifiers:
            out = f"{kind[0]}{2 * int(kind[1:])}"
        if "hi" in modifiers or out not in _TYPES:
            raise UnknownInstructionError(".".join([name, *modifiers]))
        values = [self.get(o, out if index == 2 else kind).astype(_TYPES[out]) for index, o in enumerate(operands)]
        function = {"max": np.maximum, "min": np.minimum}[name] if "NaN" in modifiers else _ARITHMETIC[name]
        self.put(result, function(*values).astype(_TYPES[out]))

    def op_shl(self, modifiers, result, value, amount):
        self.put(result, self.get(value, modifiers[-1]) << self.get(amount, "u8").astype(_TYPES[modifiers[-1]]))

    def op_shr(self, modifiers, result, value, amount):
        self.put(result, self.get(value, modifiers[-1]) >> self.get(amount, "u8").astype(_TYPES[modifiers[-1]]))

    def op_bfe(self, modifiers, result, value, first, length):
        spare = 8 * _TYPES[modifiers[-1]].itemsize - int(length)
        self.put(result, self.get(value, modifiers[-1]) << (spare - int(first)) >> spare)

    def op_prmt(self, modifiers, result, low, high, selector):
        both, selector = self.get(low, "b32") | self.get(high, "b32").astype("u8") << 32, self.get(selector, "b64")

        def chosen(nibble):  # its top bit asks for the byte's sign in place of the byte
            byte = both >> 8 * (nibble & 7) & 0xFF
            return np.where(nibble & 8, (byte >> 7) * 0xFF, byte)

        self.put(result, sum(chosen(selector >> 4 * byte) << 8 * byte for byte in range(4)))

    def op_selp(self, modifiers, result, yes, no, condition):
        self.put(result, np.where(self.get(condition, "pred"), *(self.get(o, modifiers[-1]) for o in (yes, no))))

    def op_setp(self, modifiers, results, left, right):
        test, kind = modifiers[0], modifiers[-1]
        for half, result in enumerate(results.split("|")):
            if kind.endswith("x2"):
                a, b = (_from_half(self.get(o, "b32") >> 16 * half, kind[:-2]) for o in (left, right))
            else:
                a, b = self.get(left, kind), self.get(right, kind)
            unordered = (a != a) | (b != b) if test.endswith("u") else False
            self.put(result, _COMPARISONS[test.removesuffix("u")](a, b) | unordered)

    def op_mov(self, modifiers, result, source):
        if isinstance(result, list):
            width = int(modifiers[-1][1:]) // len(result)
            for index, part in enumerate(result):
                self.put(part, self.get(source, "b64") >> width * index)
        elif isinstance(source, list):
            width = int(modifiers[-1][1:]) // len(source)
            self.put(result, sum(self.get(o, f"b{width}").astype("u8") << width * i for i, o in enumerate(source)))
        else:
            self.put(result, self.get(source, modifiers[-1]))

    def op_cvt(self, modifiers, result, *sources):
        out, kind = modifiers[-2:]
        values = [self.get(source, kind) for source in sources]
        if out.removesuffix("x2") in ("bf16", "f16"):
            halves = [_to_half(value.astype("f4"), out.removesuffix("x2")).astype("u4") for value in values]
            self.put(result, halves[0] << 16 | halves[1] if out.endswith("x2") else halves[0])
        else:
            self.put(result, (np.floor(values[0]) if "rmi" in modifiers else values[0]).astype(_TYPES[out]))

    def op_shfl(self, modifiers, result, value, lane, *_):
        lane = self.get(lane, "s32")
        source = self.thread ^ lane if "bfly" in modifiers else self.thread & ~31 | lane & 31
        self.put(result, self.get(value, "b32")[source])

    def op_redux(self, modifiers, result, value, members):
        if "max" not in modifiers or (self.get(members, "b32") != 0xFFFFFFFF).any():
            raise UnknownInstructionError(".".join(["redux", *modifiers]))
        self.put(result, self.get(value, modifiers[-1]).reshape(-1, 32).max(1).repeat(32))

    def locate(self, operand, is_global, size, active):
        """The memory, and the `size` byte indices in it of each active thread."""
        base, _, offset = operand[1:-1].partition("+")
        addresses = (self.get(base, "s64" if is_global else "s32").astype("i8") + int(offset or 0))[active]
        assert not (addresses % size).any(), f"misaligned access of {size} bytes"
        if not is_global or not len(addresses):
            assert (addresses >= 0).all()
            return self.shared, addresses[:, None] + np.arange(size)
        first, end = int(addresses.min()), int(addresses.max()) + size
        assert ((self.regions[:, 0] <= first) & (end <= self.regions[:, 1])).any(), "access outside every tensor"
        memory = np.frombuffer((ctypes.c_char * (end - first)).from_address(first), "u1")
        return memory, (addresses - first)[:, None] + np.arange(size)

    def op_ld(self, modifiers, results, address):
        results, dtype = [results] if isinstance(results, str) else results, _TYPES[modifiers[-1]]
        values = np.zeros((self.threads, len(results)), dtype)
        if "param" in modifiers:
            values[:] = self.parameters[int(address[:-1].rpartition("_")[2])]
        else:
            memory, indices = self.locate(address, "global" in modifiers, values[0].nbytes, self.active)
            values[self.active] = memory[indices].view(dtype)
        for result, column in zip(results, values.T, strict=True):
            self.put(result, column.copy())

    def op_st(self, modifiers, address, sources):
        values = np.stack([self.get(o, modifiers[-1]) for o in ([sources] if isinstance(sources, str) else sources)], 1)
        memory, indices = self.locate(address, "global" in modifiers, values[0].nbytes, self.active)
        memory[indices] = values[self.active].view("u1")

    def op_cp(self, modifiers, target, source, size, used=None):
        size = int(size, 0)
        reading = self.active & (self.get(used, "u32") != 0 if used else True)
        values = np.zeros((self.threads, size), "u1")
        memory, indices = self.locate(source, True, size, reading)
        values[reading] = memory[indices]
        self.shared[self.locate(target, False, size, self.active)[1]] = values[self.active]

    def fragment_bytes(self, modifiers, address, count):
        """For ldmatrix and stmatrix: the shared bytes of each (register, thread). Eight lanes name a matrix's rows."""
        indices = self.locate(address, False, 16, self.thread % 32 < 8 * count)[1].reshape(-1, count, 8, 8, 2)
        indices = indices.swapaxes(2, 3) if "trans" in modifiers else indices
        return indices.swapaxes(0, 1).reshape(count, self.threads, 4)

    def op_ldmatrix(self, modifiers, results, address):
        for result, indices in zip(results, self.fragment_bytes(modifiers, address, len(results)), strict=True):
            self.put(result, np.ascontiguousarray(self.shared[indices]).view("u4")[:, 0])

    def op_stmatrix(self, modifiers, address, sources):
        for source, indices in zip(sources, self.fragment_bytes(modifiers, address, len(sources)), strict=True):
            self.shared[indices] = self.get(source, "b32")[:, None].view("u1")

    def fragments(self, registers, kind, row_halves):
        """Each warp's operand as (warps, 8 * row_halves, depth): a register is 8 rows of 4 words."""
        words = np.stack([self.get(register, "b32") for register in registers])
        words = words.reshape(-1, row_halves, self.threads // 32, 8, 4).transpose(2, 1, 3, 0, 4)
        return _operand_values(words.reshape(self.threads // 32, 8 * row_halves, -1), kind)

    def accumulate(self, results, product, addends):
        """`product` is (warps, 16, n). Four registers hold each 16 x 8 of it."""
        values = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, self.threads)
        for result, value, addend in zip(results, values, addends, strict=True):
            self.put(result, (value + addend).astype("f4"))

    def op_mma(self, modifiers, results, left, right, addends):
        product = self.fragments(left, modifiers[-2], 2) @ self.fragments(right, modifiers[-2], 1).swapaxes(1, 2)
        self.accumulate(results, product, [self.get(addend, "f32") for addend in addends])

    def shared_operand(self, operand, kind, lines, transposed):
        """Each warp group's (lines, depth) matrix, from its descriptor."""
        size, matrices = 4 if kind == "tf32" else 2, []
        line, depth = np.arange(lines)[:, None], np.arange(32 // size)[None, :]
        for descriptor in map(int, self.get(operand, "b64")[::128]):
            start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
            width = (0, 128, 64, 32)[descriptor >> 62]
            if not width or descriptor >> 49 & 7:
                raise UnknownInstructionError("a matrix descriptor with no swizzle, or with an offset")
            if transposed:
                at = line * size % width + line * size // width * leading + depth % 8 * width + depth // 8 * stride
            else:
                at = line % 8 * width + line // 8 * stride + depth * size
            at = start + at
            at ^= (at >> 7 & (width // 16 - 1)) << 4
            matrices.append(
                _operand_values(self.shared[at[..., None] + np.arange(size)].reshape(lines, 32).view("u4"), kind)
            )
        return np.stack(matrices)

    def op_wgmma(self, modifiers, results, left, right, keep, *flags):
        kind, transposes = modifiers[-1], ["0", "0", *flags[2:]]
        if isinstance(left, list):
            left = self.fragments(left, kind, 2)
        else:
            left = self.shared_operand(left, kind, 64, transposes[-2] == "1").reshape(self.threads // 32, 16, -1)
        right = self.shared_operand(right, kind, 2 * len(results), transposes[-1] == "1").repeat(4, 0)
        addends = [np.where(self.get(keep, "pred"), self.get(result, "f32"), 0) for result in results]
        self.accumulate(results, left @ right.swapaxes(1, 2), addends)
