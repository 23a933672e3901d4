"""Finds, in a kernel's TTGIR, shared buffers that a copy can overwrite while the tensor cores still read them.

A pipelined loop keeps a ring of buffers for each operand. It starts some copies before the loop and one in each turn.
If a product is left in flight past the end of a turn, its buffer is still taken when that turn's copy starts, so the
ring needs a buffer for every one of those copies.
"""

import re
from dataclasses import dataclass

_RING = re.compile(r"(%\w+) = ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x")
_VIEW = re.compile(r"(%\w+) = ttg\.memdesc_\w+ (%\w+)")
_COPY = re.compile(r"ttg\.async_copy_global_to_local %\w+, (%\w+)")
_PRODUCT = re.compile(r"ttng\.warp_group_dot (%\w+), (%\w+)")
_WAIT = re.compile(r"ttng\.warp_group_dot_wait .*pendings = (\d+)")
_DEFINITION = re.compile(r"\s*(%\w+)(?::\d+)? = ")


@dataclass
class Ring:
    buffers: int
    copies: int = 0
    in_flight: bool = False

    @property
    def is_overrun(self):
        return self.in_flight and self.copies > self.buffers


def rings_of(ttgir):
    rings, ring_behind, being_read = [], {}, []
    for line in ttgir.splitlines():
        if defined := _DEFINITION.match(line):  # sibling regions use the same names
            ring_behind.pop(defined[1], None)
        if found := _RING.search(line):
            ring_behind[found[1]] = Ring(int(found[2]))
            rings.append(ring_behind[found[1]])
        elif (found := _VIEW.search(line)) and found[2] in ring_behind:
            ring_behind[found[1]] = ring_behind[found[2]]
        elif found := _COPY.search(line):
            ring_behind[found[1]].copies += 1
        elif found := _PRODUCT.search(line):
            being_read += [ring_behind[operand] for operand in found.groups() if operand in ring_behind]
        elif found := _WAIT.search(line):
            for ring in being_read:
                ring.in_flight |= int(found[1]) > 0
            being_read = []
    return rings
