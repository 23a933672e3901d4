// Whole-space momentum in 4 or 8 bits, in the layout of frugal_opt/numerics/packing.py.
#pragma once

#include "block.h"

namespace {

// A stretch of one row's momentum in float32. It stays in the first-level cache from `decode` to `encode`.
struct Stretch {
    static constexpr Index LENGTH = 16 * CODE_BLOCK;

    const Index bits;
    float* const values;
    int8_t *const codes, *const nibbles;  // one value a byte, and two

    Stretch(Index bits, Arena& arena)
        : bits(bits),
          values(arena.take<float>(LENGTH)),
          codes(arena.take<int8_t>(LENGTH)),
          nibbles(arena.take<int8_t>(LENGTH / 2)) {}

    Index bytes(Index size) const { return divide_up(size * bits, 8); }

    NOINLINE void decode(const int8_t* stored, const float* scales, Index size) const {
        __builtin_memcpy(bits == 4 ? nibbles : codes, stored, bytes(size));
        if (bits == 4) split_nibbles(nibbles, codes, bytes(size));
        for (Index first = 0; first < size; first += CODE_BLOCK) decode_block(codes + first, *scales++, values + first);
    }

    NOINLINE void encode(int8_t* stored, float* scales, Index size, const uint32_t* column_noise,
                         uint32_t row_noise) const {
        const float top = bits == 4 ? 7 : 127;
        const Index blocks = divide_up(size, CODE_BLOCK);
        __builtin_memset(values + size, 0, (blocks * CODE_BLOCK - size) * sizeof(float));  // 0 stays 0 under any noise
        for (Index block = 0; block < blocks; ++block) scales[block] = peak(values + block * CODE_BLOCK) / top;
        for (Index first = 0; first < size; first += CODE_BLOCK) {
            encode_block(values + first, *scales++, top, column_noise + first, row_noise, codes + first);
        }
        if (bits == 4) join_nibbles(codes, nibbles, bytes(size));
        __builtin_memcpy(stored, bits == 4 ? nibbles : codes, bytes(size));
    }

    static INLINE void decode_block(const int8_t* from, float scale, float* to) {
        UNROLLED for (Index at = 0; at < CODE_BLOCK; at += LANES) {
            store(to + at, __builtin_convertvector(load_bytes(from + at), Floats) * scale);
        }
    }

    static INLINE void encode_block(const float* from, float scale, float top, const uint32_t* column_noise,
                                    uint32_t row_noise, int8_t* to) {
        const float inverse = 1 / (scale < __FLT_MIN__ ? __FLT_MIN__ : scale);
        UNROLLED for (Index at = 0; at < CODE_BLOCK; at += LANES) {
            const Lanes noise = (Lanes)((load<Bits>(column_noise + at) + row_noise) >> 16);
            Floats level = multiply_add(0x1p-16f, __builtin_convertvector(noise, Floats), load(from + at) * inverse);
            level = level > top ? splat(top) : level;
            level = level < -top ? splat(-top) : level;
            level = level == level ? level : Floats{};
            store_bytes(to + at, __builtin_convertvector(rounded_down(level), Lanes));
        }
    }
};

template <Storage storage>
struct FewBits {
    const Index held_rows;
    Block<storage> block;
    const Stretch momentum;
    uint32_t* const noise_table;
    Noise noise;

    FewBits(const Job& job, Index batch, const Box& box, char*, Arena& arena)
        : held_rows(runs_down(job) ? box.columns : 1),
          block(job, batch, box, held_rows, arena),
          momentum(job.rule.packed_bits, arena),
          noise_table(arena.take<uint32_t>(round_up(box.columns, CODE_BLOCK))) {}

    void open() {
        const Job& job = block.job;
        noise = Noise(noise_table, uint32_t(job.noise_key), Stream::exp_avg, job.view.start, job.view.transposed,
                      block.batch, block.box);
    }

    void project(Index count) {
        if (block.rules.subsets == Subsets::rows) block.sum_row_squares(count);
    }

    void apply(Index) {
        const Job& job = block.job;
        const Box& box = block.box;
        const Index row_bytes = momentum.bytes(stored_columns(job));
        const Index row_scales = divide_up(stored_columns(job), CODE_BLOCK);
        const Index first = block.transposed ? 0 : block.current, end = block.transposed ? box.rows : first + 1;
        for (Index row = first; row < end; ++row) {
            const Index line = block.batch * stored_rows(job) + box.row + row;
            for (Index column = 0; column < box.columns; column += Stretch::LENGTH) {
                const Index size = smaller(Stretch::LENGTH, box.columns - column);
                int8_t* const codes = job.codes + line * row_bytes + momentum.bytes(box.column + column);
                float* const scales = job.code_scales + line * row_scales + (box.column + column) / CODE_BLOCK;
                momentum.decode(codes, scales, size);
                auto write_stretch = [&](const Rules& rules) INLINE_LAMBDA { write(rules, row, column, size); };
                block.rules.template specialise<storage>(write_stretch, ADAM_SN);
                momentum.encode(codes, scales, size, noise.by_column + column, noise.of_row(row));
            }
        }
    }

    struct Seconds {
        Floats before, after;
    };

    // What divides these values of the momentum. A second moment of their own is yet to be updated.
    INLINE Seconds seconds(const Rules& rules, Floats grad, Index row, Index at, Index count) const {
        if (rules.stateful == Stateful::adam) {
            const Floats old = block.exp_avg_sq.line(row).read(at, count);
            return {old, multiply_add(rules.gain2 * grad, grad, old * rules.beta2)};
        }
        if (rules.subsets == Subsets::rows)
            return {load(block.old_subset_sq + at), block.row_subsets().read(at, count)};
        const Floats old = block.subset_sq.line(row).read(at, count);
        return {old, multiply_add(rules.weighted_subset_gain, grad * grad, old * rules.subset_keep)};
    }

    INLINE void write(const Rules& rules, Index row, Index column, Index size) {
        const Line<Storage::float32> first{reinterpret_cast<char*>(momentum.values)};
        const Line<storage> second = block.exp_avg_sq.line(row, column);
        const bool is_relative = block.job.rule.relative_momentum;
        auto change = [&](Floats grad, Index at, Index count) INLINE_LAMBDA {
            if (!is_relative) return rules.stateful_direction(grad, first, second, at, count);
            const Seconds divisor = seconds(rules, grad, row, column + at, count);
            store(momentum.values + at, from_relative(load(momentum.values + at), divisor.before));
            const Floats direction = rules.stateful_direction(grad, first, second, at, count);
            store(momentum.values + at, to_relative(load(momentum.values + at), divisor.after));
            return direction;
        };
        block.template write_row<true>(rules, row, column, size, change);
    }
};

}  // namespace
