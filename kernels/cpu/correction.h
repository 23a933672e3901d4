// A bfloat16 weight's 4 further bits, as in frugal_opt/numerics/correction.py.
#pragma once

#include "storage.h"

namespace {

// Those of a stretch of one stored row, which begins at an even column.
struct Correction {
    uint8_t* data;

    INLINE Floats join(Floats visible, Index at, Index count) const {
        uint32_t words[2] = {};
        count == LANES ? __builtin_memcpy(words, data + at / 2, LANES / 2)
                       : __builtin_memcpy(words, data + at / 2, (count + 1) / 2);
        const Bits spread = lane_numbers() < 8 ? Bits{} + words[0] : Bits{} + words[1];
        const Lanes codes = (Lanes)(spread << (28 - shifts())) >> 28;
        const Floats rest = __builtin_convertvector(codes, Floats) * (1.0f / 16);
        return multiply_add(rest, level(multiply_add(rest, level(visible), visible)), visible);
    }

    // Returns the visible part. `noise` is uniform in [0, 65536).
    INLINE Floats split(Floats value, Bits noise, Index at, Index count) const {
        const Floats spacing = level(value), scaled = value / spacing * 16, lower = rounded_down(scaled);
        const Floats draws = __builtin_convertvector((Lanes)noise, Floats);
        const Floats fine = lower + rounded_down(multiply_add(0x1p-16f, draws, scaled - lower));
        const Floats whole = rounded_down(multiply_add(1.0f / 16, fine, splat(0.5f)));
        const Floats rest = fine == fine ? multiply_add(-16, whole, fine) : Floats{};
        Bits codes = ((Bits) __builtin_convertvector(rest, Lanes) & 15) << shifts();
        codes = lane_numbers() < uint32_t(count) ? codes : Bits{};
        uint32_t words[2] = {};
        UNROLLED for (int lane = 0; lane < LANES; ++lane) words[lane / 8] |= codes[lane];
        count == LANES ? __builtin_memcpy(data + at / 2, words, LANES / 2)
                       : __builtin_memcpy(data + at / 2, words, (count + 1) / 2);
        return whole * spacing;
    }

    static INLINE Bits lane_numbers() {
        Bits numbers;
        UNROLLED for (int lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
        return numbers;
    }

    static INLINE Bits shifts() { return (lane_numbers() & 7) * 4; }

    static INLINE Floats level(Floats value) {
        const Floats power = (Floats)((Bits)value & 0x7F800000);
        return (power < 0x1p-100f ? splat(0x1p-100f) : power) * 0x1p-7f;
    }

    // For small values and NaN.
    static INLINE Floats rounded_down(Floats value) {
        const Floats nearest = value + 0x1.8p23f - 0x1.8p23f;
        return nearest > value ? nearest - 1 : nearest;
    }
};

}  // namespace
