// Reading and writing stored matrices as float32 vectors, with the rounding of frugal_opt/numerics/rounding.py.
#pragma once

#include "vector.h"

namespace {

// What the compiler may assume of every tensor of a job. The results are the same under `any`.
enum class Storage {
    float32,   // contiguous rows, no compensation
    bfloat16,  // contiguous rows, no compensation, stochastic rounding
    any,
};

enum class Stream : uint32_t { weight, exp_avg, exp_avg_sq, subset_sq, compensation };

template <class Integers>
INLINE Integers mix(Integers value) {
    value = (value ^ (value >> 16)) * 0x21F0AAADu;
    value = (value ^ (value >> 15)) * 0x735A2D97u;
    return value ^ (value >> 15);
}

NOINLINE Floats gather(const char* from, Index stride, Index count, bool is_bfloat16) {
    Bits bits{};
    for (Index lane = 0; lane < count; ++lane) {
        const char* at = from + lane * stride;
        bits[lane] = is_bfloat16 ? uint32_t(load<uint16_t>(at)) << 16 : load<uint32_t>(at);
    }
    return (Floats)bits;
}

NOINLINE void scatter(char* to, Index stride, Index count, bool is_bfloat16, Bits bits) {
    for (Index lane = 0; lane < count; ++lane) {
        is_bfloat16 ? store(to + lane * stride, uint16_t(bits[lane] >> 16)) : store(to + lane * stride, bits[lane]);
    }
}

// A stretch of one stored row.
template <Storage storage>
struct Line {
    char* data;
    Index given_stride;  // in bytes
    bool given_bfloat16;
    uint32_t row_noise;
    const uint32_t* column_noise;  // null for rounding to nearest

    INLINE bool is_bfloat16() const { return storage == Storage::any ? given_bfloat16 : storage == Storage::bfloat16; }
    INLINE Index item_bytes() const { return is_bfloat16() ? 2 : 4; }
    INLINE Index stride() const { return storage == Storage::any ? given_stride : item_bytes(); }
    INLINE char* address(Index at) const { return data + at * stride(); }

    // Lanes beyond `count` are 0.
    INLINE Floats read(Index at, Index count) const {
        if (count < LANES && stride() == 4 && !is_bfloat16()) return load_first(address(at), count);
        if (count < LANES || stride() != item_bytes()) return gather(address(at), stride(), count, is_bfloat16());
        return is_bfloat16() ? from_bfloat16(load<Halves>(address(at))) : load(address(at));
    }

    // Returns the value as it was stored.
    INLINE Floats write(Index at, Index count, Floats value) const {
        const Bits bits = is_bfloat16() ? rounded(at, value) : (Bits)value;
        if (count < LANES && stride() == 4 && !is_bfloat16()) {
            UNROLLED for (int lane = 0; lane < LANES; ++lane) {
                if (lane < count) store(address(at + lane), value[lane]);
            }
        } else if (count < LANES || stride() != item_bytes()) {
            scatter(address(at), stride(), count, is_bfloat16(), bits);
        } else {
            is_bfloat16() ? store(address(at), upper_halves(bits)) : store(address(at), value);
        }
        return is_bfloat16() ? (Floats)(bits & 0xFFFF0000) : value;
    }

    INLINE Bits noise(Index at) const { return (load<Bits>(column_noise + at) + row_noise) >> 16; }

    INLINE Bits rounded(Index at, Floats value) const {
        const Bits bits = (Bits)value;
        const bool stochastic = storage == Storage::bfloat16 || column_noise;
        const Bits nudge = stochastic ? noise(at) : 0x7FFF + (bits >> 16 & 1);
        return value == value ? bits + nudge : Bits{} + 0x7FC00000;  // a NaN's payload could carry into its sign
    }
};

// Part of a stored matrix.
struct Box {
    Index row, column, rows, columns;
};

// The noise of a box. An element's is the upper half of its row's word plus its column's.
struct Noise {
    uint32_t row_key = 0;
    const uint32_t* by_column = nullptr;  // null for rounding to nearest

    Noise() = default;

    // `start` is where this shard begins in the whole view, and `table` is scratch space.
    Noise(uint32_t* table, uint32_t noise_key, Stream stream, const Index start[3], bool transposed, Index batch,
          const Box& box)
        : by_column(table) {
        const uint32_t key = mix(noise_key + uint32_t(stream));
        const uint32_t by_view_row = mix(key + uint32_t(start[0] + batch)) + uint32_t(start[1]);
        const uint32_t by_view_column = ~key + uint32_t(start[2]);
        row_key = (transposed ? by_view_column : by_view_row) + uint32_t(box.row);
        const uint32_t column_key = (transposed ? by_view_row : by_view_column) + uint32_t(box.column);
        Bits keys;
        for (int lane = 0; lane < LANES; ++lane) keys[lane] = column_key + lane;
        for (Index at = 0; at < box.columns; at += LANES) store(table + at, mix(keys + uint32_t(at)));
    }

    INLINE uint32_t of_row(Index row) const { return mix(row_key + uint32_t(row)); }
};

// A box of one stored matrix. Rows and columns count from the box's corner.
template <Storage storage>
struct Matrix {
    char* data = nullptr;
    Index row_stride = 0, column_stride = 0;  // in bytes
    bool is_bfloat16 = false;
    Noise noise;

    Matrix() = default;

    Matrix(const StridedTensor& whole, Index batch, const Box& box) : is_bfloat16(whole.tensor.is_bfloat16) {
        if (!whole.tensor.data) return;
        const Index item_bytes = is_bfloat16 ? 2 : 4;
        row_stride = whole.row_stride * item_bytes;
        column_stride = whole.column_stride * item_bytes;
        data = whole.tensor.data + batch * whole.batch_stride * item_bytes;
        data += box.row * row_stride + box.column * column_stride;
    }

    INLINE Line<storage> line(Index row, Index column = 0) const {
        const bool noisy = storage == Storage::bfloat16 || (storage == Storage::any && noise.by_column);
        return {data + row * row_stride + column * column_stride, column_stride, is_bfloat16,
                noisy ? noise.of_row(row) : 0, noisy ? noise.by_column + column : nullptr};
    }
};

StridedTensor contiguous(const Tensor& tensor, Index rows, Index columns) {
    return {tensor, rows * columns, columns, 1};
}

// Copies a line to `to`, whose last vector is filled up with zeros.
template <Storage storage>
INLINE void copy_line(const Line<storage> line, Index size, float* to) {
    for_each_vector(size, [&](Index at, Index count) INLINE_LAMBDA { store(to + at, line.read(at, count)); });
}

// The column guard's scales, as they lie along a stored row.
struct Scales {
    const float* each = nullptr;  // null where the row has one scale
    float shared = 1;

    INLINE Floats read(Index at, Index count) const {
        if (!each) return splat(shared);
        return Line<Storage::float32>{reinterpret_cast<char*>(const_cast<float*>(each))}.read(at, count);
    }
};

// The sum of squares of a scaled line. Its order of additions is the same for every vector width.
template <Storage storage>
INLINE float sum_squares(const Line<storage> line, const Scales scales, Index size) {
    constexpr Index WIDTH = 32, VECTORS = WIDTH / LANES;
    Floats sums[VECTORS];  // with `= {}` or a loop that it cannot unroll, GCC keeps them in memory
    UNROLLED for (Floats& sum : sums) sum = Floats{};
    auto add = [&](Index vector, Index at, Index count) INLINE_LAMBDA {
        const Floats value = line.read(at, count) * scales.read(at, count);
        sums[vector] = multiply_add(value, value, sums[vector]);
    };
    Index at = 0;
    for (; at + WIDTH <= size; at += WIDTH) {
        UNROLLED for (Index vector = 0; vector < VECTORS; ++vector) add(vector, at + vector * LANES, LANES);
    }
    UNROLLED for (Index vector = 0; vector < VECTORS; ++vector, at += LANES) {
        if (at < size) add(vector, at, smaller(LANES, size - at));
    }
    UNROLLED for (Index upper = VECTORS - 1; upper > 0; --upper) {  // the upper half onto the lower, until one is left
        sums[upper - (upper >= 4 ? 4 : upper >= 2 ? 2 : 1)] += sums[upper];
    }
    return sum_lanes(sums[0]);
}

// Adds the squares of `rows` rows to `sums`, column by column, and prefetches `ahead` bytes further on.
// `scales` has one value for each row, or is null.
template <Index rows, Storage storage>
INLINE void add_squares(const Line<storage> first, const float* scales, Index row_stride, Index size, float* sums,
                        Index ahead) {
    for_each_vector(size, [&](Index at, Index count) INLINE_LAMBDA {
        Floats sum = load(sums + at);
        Line<storage> line = first;
        UNROLLED for (Index row = 0; row < rows; ++row, line.data += row_stride) {
            if (ahead) prefetch(line.address(at) + ahead);
            const Floats value = scales ? line.read(at, count) * scales[row] : line.read(at, count);
            sum = multiply_add(value, value, sum);
        }
        store(sums + at, sum);
    });
}

}  // namespace
