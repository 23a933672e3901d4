// The inner loop of a matrix product. While it multiplies, it prefetches what its caller will read next.
#pragma once

#include "block.h"

namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr Index TILE_VECTORS = 4;  // 32 registers
#else
constexpr Index TILE_VECTORS = 2;
#endif

// The right-hand factor is packed in panels: `depth` rows of this many columns. The last panel may be narrower.
constexpr Index PANEL = TILE_VECTORS * LANES;

constexpr Index STEPS_BETWEEN_PREFETCHES = 16;

// Walks over the cache lines of a box, a few at a time.
struct Prefetcher {
    const char *next = nullptr, *row_end = nullptr;
    Index row_bytes = 0, row_stride = 0, rows = 0, lines_a_turn = 0;

    Prefetcher() = default;

    // Aims to be done a little before the last of `turns` turns.
    template <Storage storage>
    Prefetcher(const Matrix<storage>& matrix, const Box& box, Index turns) : row_stride(matrix.row_stride) {
        const Line<storage> line = matrix.line(box.row, box.column);
        // The processor follows a short run of whole rows by itself.
        const bool is_short = row_stride > 0 && row_stride <= 4 * CACHE_LINE;
        if (line.stride() != line.item_bytes() || box.rows <= 0 || box.columns <= 0 || is_short) return;
        const bool aligned = !((reinterpret_cast<uintptr_t>(line.data) | row_stride) % CACHE_LINE);
        row_bytes = round_up(box.columns * line.item_bytes(), CACHE_LINE) + (aligned ? 0 : CACHE_LINE);
        next = line.data;
        row_end = next + row_bytes;
        rows = box.rows;
        lines_a_turn = divide_up(rows * row_bytes / CACHE_LINE * 8, turns * 7);
    }

    INLINE void take_turn() {
        for (Index left = lines_a_turn; left && rows; --left) {
            prefetch(next);
            if ((next += CACHE_LINE) == row_end) row_end += row_stride, next = row_end - row_bytes, --rows;
        }
    }
};

struct Prefetchers {
    Prefetcher grad, weight;
};

// TILE_ROWS rows of the left-hand factor. Strides count elements.
struct Rows {
    const float* data;
    Index row_stride, depth_stride;
};

template <Index vectors>
NOINLINE void multiply_tile(Rows left, const float* panel, Index depth, float* out, Index out_stride, bool add,
                            Prefetchers& ahead) {
    Floats sums[TILE_ROWS][vectors];
    UNROLLED for (auto& row : sums) {
        UNROLLED for (Floats& sum : row) sum = Floats{};
    }
    const float* column = left.data;
    for (; depth > 0; depth -= STEPS_BETWEEN_PREFETCHES) {
        ahead.grad.take_turn();
        ahead.weight.take_turn();
        const float* const end = panel + smaller(depth, STEPS_BETWEEN_PREFETCHES) * vectors * LANES;
        do {
            Floats right[vectors];
            UNROLLED for (Index at = 0; at < vectors; ++at) right[at] = load(panel + at * LANES);
            UNROLLED for (Index row = 0; row < TILE_ROWS; ++row) {
                const Floats value = splat(column[row * left.row_stride]);
                UNROLLED for (Index at = 0; at < vectors; ++at) sums[row][at] =
                    multiply_add(value, right[at], sums[row][at]);
            }
            column += left.depth_stride;
        } while ((panel += vectors * LANES) != end);
    }
    UNROLLED for (Index row = 0; row < TILE_ROWS; ++row) {
        UNROLLED for (Index at = 0; at < vectors; ++at) {
            float* const to = out + row * out_stride + at * LANES;
            store(to, add ? load(to) + sums[row][at] : sums[row][at]);
        }
    }
}

// A packed right-hand factor, whose columns are filled up with zeros to whole vectors.
struct Panels {
    float* data;
    Index depth, columns;

    static Panels take(Arena& arena, Index depth, Index columns) {
        return {arena.take<float>(depth * round_up(columns, LANES)), depth, round_up(columns, LANES)};
    }

    // `column` is the first of its panel.
    Index width(Index column) const { return smaller(PANEL, columns - column); }
    float* row(Index at, Index column) const { return data + column * depth + at * width(column); }

    // Fills the columns from `first` on with `count` rows of `from`. `first` begins a panel.
    void pack_transposed(const float* from, Index stride, Index first, Index count) const {
        for (Index done = 0; done < count; done += PANEL) {
            const Index size = width(first + done), real = smaller(size, count - done);
            for (Index at = 0; at < depth; ++at) {
                float* const to = row(at, first + done);
                copy_strided(from + done * stride + at, stride, to, 1, real);
                for (Index column = real; column < size; ++column) to[column] = 0;
            }
        }
    }
};

// How many turns the prefetchers get in one call of `multiply` with this box.
Index turns_in(const Box& part) {
    return divide_up(part.columns, PANEL) * divide_up(part.rows, STEPS_BETWEEN_PREFETCHES);
}

// `out` becomes, or with `add` grows by, `left` times a box of `right`. Each sum runs along the depth in order.
void multiply(Rows left, const Panels& right, const Box& part, float* out, Index out_stride, bool add,
              Prefetchers& ahead) {
    for (Index done = 0; done < part.columns; done += PANEL) {
        const Index vectors = right.width(part.column + done) / LANES;
        const auto tile = vectors == TILE_VECTORS ? multiply_tile<TILE_VECTORS>
                          : vectors == 1          ? multiply_tile<1>
                          : vectors == 2          ? multiply_tile<2>
                                                  : multiply_tile<TILE_VECTORS - 1>;
        tile(left, right.row(part.row, part.column + done), part.rows, out + done, out_stride, add, ahead);
    }
}

}  // namespace
