// Values in 4 or 8 bits, in the layout of frugal_opt/numerics/packing.py.
#pragma once

#include "vector.h"

namespace {

constexpr Index CODE_BLOCK = 64;  // values that share a scale

// These two see neighbouring codes as the two bytes of a little-endian bfloat16.
INLINE void split_nibbles(const int8_t* from, int8_t* to, Index pairs) {
    for (Index at = 0; at < pairs; at += LANES) {
        const Lanes pair = load_bytes(from + at), even = ((pair & 15) ^ 8) - 8, odd = pair >> 4;
        store(to + 2 * at, upper_halves((Bits)odd << 24 | (Bits)(even & 255) << 16));
    }
}

INLINE void join_nibbles(const int8_t* from, int8_t* to, Index pairs) {
    for (Index at = 0; at < pairs; at += LANES) {
        const Lanes pair = (Lanes)from_bfloat16(load<Halves>(from + 2 * at));
        store_bytes(to + at, (pair >> 20 & ~15) | (pair >> 16 & 15));
    }
}

// Magnitudes are compared as integers, among which NaN is the largest.
INLINE float peak(const float* block) {
    Lanes largest{};
    UNROLLED for (Index at = 0; at < CODE_BLOCK; at += LANES) {
        const Lanes own = (Lanes)magnitude(load(block + at));
        largest = own > largest ? own : largest;
    }
    const int32_t word = largest_lane(largest);
    return load<float>(&word);
}

// For values below 2 ** 22, and NaN.
INLINE Floats rounded_down(Floats value) {
    const Floats nearest = value + 0x1.8p23f - 0x1.8p23f;
    return nearest > value ? nearest - 1 : nearest;
}

}  // namespace
