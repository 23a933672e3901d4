// A weight's visible part and its correction, as in frugal_opt/numerics/correction.py.
#pragma once

#include "codes.h"
#include "storage.h"

namespace {

// Holds a stretch of one stored row in float32, from `join` to `split`. A stretch begins where a run does.
struct WeightParts {
    struct Place {
        Line<Storage::any> visible;  // of a packed weight, only for its noise
        Index line, column, size;    // the row is counted through the whole batch
    };

    const Job& job;
    const Index bits, width;
    float* const values;
    int8_t *const codes, *const rests, *const nibbles;

    WeightParts(const Job& job, Index most, Arena& arena)
        : job(job),
          bits(job.rule.correction_bits),
          width(job.view.transposed ? job.view.rows : job.view.columns),
          values(arena.take<float>(bits ? round_up(most, CODE_BLOCK) : 0)),
          codes(arena.take<int8_t>(bits ? most : 0)),
          rests(arena.take<int8_t>(bits ? most : 0)),
          nibbles(arena.take<int8_t>(bits ? most : 0)) {}

    Index bytes(Index size) const { return divide_up(size * bits, 8); }
    int8_t* correction(const Place& place) const {
        return job.correction + place.line * bytes(width) + bytes(place.column);
    }
    char* stored_codes(const Place& place) const { return job.weight.tensor.data + place.line * width + place.column; }

    uint16_t* scales(const Place& place) const {
        return job.weight_scales + place.line * divide_up(width, CODE_BLOCK) + place.column / CODE_BLOCK;
    }

    NOINLINE void join(const Place place) const {
        const float share = 1.0f / (1 << bits);
        __builtin_memcpy(bits == 4 ? nibbles : rests, correction(place), bytes(place.size));
        if (bits == 4) split_nibbles(nibbles, rests, bytes(place.size));
        const uint16_t* const runs = job.weight_scales ? scales(place) : nullptr;
        if (runs) __builtin_memcpy(codes, stored_codes(place), place.size);
        for_each_vector(place.size, [&](Index at, Index count) INLINE_LAMBDA {
            const Floats rest = as_floats(rests + at) * share;
            if (runs) return store(values + at, (as_floats(codes + at) + rest) * widened(runs[at / CODE_BLOCK]));
            const Floats visible = place.visible.read(at, count);
            store(values + at, multiply_add(rest, level(multiply_add(rest, level(visible), visible)), visible));
        });
    }

    NOINLINE void split(const Place place) const {
        const float fine_levels = 1 << bits, share = 1 / fine_levels;
        __builtin_memset(values + place.size, 0, (round_up(place.size, CODE_BLOCK) - place.size) * sizeof(float));
        uint16_t* const runs = job.weight_scales ? scales(place) : nullptr;
        for (Index at = 0; runs && at < place.size; at += CODE_BLOCK) rescale(runs[at / CODE_BLOCK], peak(values + at));
        for_each_vector(place.size, [&](Index at, Index count) INLINE_LAMBDA {
            const Floats value = load(values + at),
                         spacing = runs ? splat(widened(runs[at / CODE_BLOCK])) : level(value);
            const Floats scaled = value / spacing * fine_levels, lower = rounded_down(scaled);
            const Floats noise = __builtin_convertvector((Lanes)place.visible.noise(at), Floats);
            const Floats fine = lower + rounded_down(multiply_add(0x1p-16f, noise, scaled - lower));
            const Floats whole = rounded_down(multiply_add(share, fine, splat(0.5f)));
            store_whole_numbers(rests + at, multiply_add(-fine_levels, whole, fine));
            runs ? store_whole_numbers(codes + at, whole) : void(place.visible.write(at, count, whole * spacing));
        });
        if (runs) __builtin_memcpy(stored_codes(place), codes, place.size);
        if (bits == 4) join_nibbles(rests, nibbles, bytes(place.size));
        __builtin_memcpy(correction(place), bits == 4 ? nibbles : rests, bytes(place.size));
    }

    static INLINE void rescale(uint16_t& scale, float peak) {
        if (peak >= 48 * widened(scale) && peak <= 127 * widened(scale)) return;
        const float fresh = peak * (1.0f / 96) < 0x1p-60f ? 0x1p-60f : peak * (1.0f / 96);
        const uint32_t word = load<uint32_t>(&fresh);
        scale = fresh == fresh ? (word + 0x7FFF + (word >> 16 & 1)) >> 16 : 0x7FC0;
    }

    static INLINE float widened(uint16_t half) {
        const uint32_t word = uint32_t(half) << 16;
        return load<float>(&word);
    }

    static INLINE Floats as_floats(const int8_t* from) { return __builtin_convertvector(load_bytes(from), Floats); }

    static INLINE void store_whole_numbers(int8_t* to, Floats value) {
        store_bytes(to, __builtin_convertvector(value == value ? value : Floats{}, Lanes));
    }

    // The spacing of bfloat16 there.
    static INLINE Floats level(Floats value) {
        const Floats power = (Floats)((Bits)value & 0x7F800000);
        return (power < 0x1p-100f ? splat(0x1p-100f) : power) * 0x1p-7f;
    }
};

}  // namespace
