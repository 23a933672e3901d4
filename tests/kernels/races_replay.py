"""For tests/races.sh: executes saved launches under ttsem. It runs without torch, in that script's environment."""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import IRSource, make_backend
from ttsem import Memory, launch_config, mlir, ops, pidraces, races

races.Access.__eq__ = object.__eq__  # ttsem 0.1.0 looks for an access in a list by comparing arrays, which raises
ops.OPS["tt.approx_divf"] = ops.OPS["arith.divf"]  # new in Triton 3.9


class Interpreter(races.RaceInterp):
    def eval_op(self, op):
        """Triton 3.9 puts a `bar.sync` after a wait for several warp groups, unless it is marked as local."""
        super().eval_op(op)
        if op.name == "ttng.warp_group_dot_wait" and self.num_warps > 4 and "warpGroupLocal" not in op.attrs:
            self.epoch[self.group] += 1


def with_barriers(code, arch):
    """The module from which LLVM's code is made: the compiler's own passes run up to there."""
    backend = make_backend(GPUTarget("cuda", arch, 32))
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        Path(file.name).write_text(code)
        module = IRSource(file.name, context := ir.context(), backend).module
    module.context = context

    def stop(passes, *_):
        passes.run(module, "races")
        raise StopIteration

    with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop), contextlib.suppress(StopIteration):
        backend.make_llir(module, {}, backend.parse_options({"enable_fp_fusion": True}), arch)
    return str(module)


def races_of(text, memory, programs, table, start, count):
    """Between the warps of each program in shared memory, and between programs in global memory."""
    module, found = mlir.parse(text), set()
    (name,) = module.funcs
    arguments = [numpy.array(table, numpy.int64), *(numpy.array(number, numpy.int32) for number in (start, count))]
    memory.trace()
    for program in range(programs):
        interpreter = Interpreter(module, memory, (programs, 1, 1), *launch_config(text))
        interpreter.run(name, arguments, (program, 0, 0))
        pairs = [(race.first, race.second) for race in interpreter.races]  # it also lists two reads that are in flight
        found |= {f"{one.op[:160]} with {other.op[:160]}" for one, other in pairs if "w" in (one.kind, other.kind)}
    assert memory.access_log, f"{name} made no access, or more than ttsem keeps"
    return [*found, *filter(None, [pidraces.find_race(memory.access_log)])]


def memory_of(case):
    memory = Memory()
    for address, content in case["memory"].items():
        memory.register(address, numpy.frombuffer(content, numpy.uint8).copy())
    return memory


def main(folder):
    mlir.enable_generic_printing()
    launched, racing, has_seen_a_race = 0, 0, False
    for path in sorted(Path(folder).glob("*.pickle")):
        case = pickle.loads(path.read_bytes())
        memory, found = memory_of(case), []
        for code, *launch in case["launches"]:
            text, launched = with_barriers(code, case["arch"]), launched + 1
            found += races_of(text, memory, *launch)
            has_seen_a_race = has_seen_a_race or bool(races_of(races.strip_barriers(text), memory_of(case), *launch))
        print("RACE" if found else "ok  ", case["name"], *(f"\n    {race}" for race in found), flush=True)
        racing += bool(found)
    assert has_seen_a_race, "ttsem finds no race even with the barriers taken out, so its silence means nothing"
    print(f"{launched} launches, and {racing} kernels with a race")
    return bool(racing)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
