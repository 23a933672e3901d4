// A subspace with an orthonormal basis P: L = G P with the sums of squares, then D P^T with the write of W.
#pragma once

#include "product.h"

namespace {

// Both products walk along the view's columns in stretches of this length. It fixes the order of L's additions.
constexpr Index STRETCH = 256;

// P in the forms that the products read, with the roots of the column guard's scales in it.
// All the blocks of a matrix share it.
struct PackedBasis {
    Panels down;            // P
    Panels up{};            // P^T, where the view is the stored orientation
    float* rows = nullptr;  // P row by row, where the view is transposed
    Index row_stride;
    float* row_squares = nullptr;  // of the whole gradient, for the sign's floor

    PackedBasis(const Job& job, Arena&& arena) : PackedBasis(job, arena) {}

    PackedBasis(const Job& job, Arena& arena)
        : down(Panels::take(arena, job.view.columns, job.rule.rank)), row_stride(padded(job.rule.rank)) {
        if (!goes_up(job)) return;
        if (job.view.transposed) {
            rows = arena.take<float>(round_up(job.view.columns, TILE_ROWS) * row_stride);
        } else {
            up = Panels::take(arena, job.rule.rank, job.view.columns);
        }
        row_squares = arena.take<float>(job.rule.sign_tolerance ? job.view.rows : 0);
    }

    // A job with no rule only asks for G P.
    static bool goes_up(const Job& job) { return job.rule.stateful != Stateful::none; }
    static Index stretches(const Job& job) { return divide_up(job.view.columns, STRETCH); }
    static Index packing_floats(const Job& job) { return PANEL * padded(job.rule.rank); }

    // Packs one stretch of P's rows. `buffer` holds `packing_floats`.
    void pack(const Job& job, Index batch, Index stretch, float* buffer) const {
        const Index columns = job.view.columns, rank = job.rule.rank, end = smaller(columns, (stretch + 1) * STRETCH);
        const Matrix<Storage::any> basis(contiguous(job.basis, columns, rank), batch, {});
        for (Index first = stretch * STRETCH; first < end; first += PANEL) {
            const Index count = smaller(PANEL, end - first);
            const float* const scales = job.column_scale ? job.column_scale + batch * columns + first : nullptr;
            float* const copies = goes_up(job) && job.view.transposed ? rows + first * row_stride : buffer;
            for (Index row = 0; row < count; ++row) {
                float* const copy = copies + row * row_stride;
                copy_line(basis.line(first + row), rank, copy);
                const float root = scales ? __builtin_sqrtf(scales[row]) : 1;
                for (Index at = 0; at < rank; at += LANES) {
                    store(copy + at, load(copy + at) * root);
                    store(down.row(first + row, at - at % PANEL) + at % PANEL, load(copy + at));
                }
            }
            if (goes_up(job) && !job.view.transposed) up.pack_transposed(copies, row_stride, first, count);
        }
    }
};

template <Storage storage>
struct Basis {
    static constexpr Index TILE_STRIDE = padded(STRETCH);

    const Index held_rows;
    Block<storage> block;
    const PackedBasis basis;
    const bool takes_sign;
    float *grads, *changes, *inside;  // tiles of G, up(D) and up(L)
    Panels delta_panels{}, low_panels{};

    Basis(const Job& job, Index batch, const Box& box, char* shared, Arena& arena)
        : held_rows(runs_down(job) ? box.columns : box.rows),
          block(job, batch, box, held_rows, arena),
          basis(job, Arena{reinterpret_cast<uintptr_t>(shared)}),
          takes_sign(job.rule.state_free == StateFree::sign),
          grads(arena.take<float>(block.transposed ? STRETCH * padded(held_rows) : TILE_ROWS * TILE_STRIDE)),
          changes(arena.take<float>(TILE_ROWS * TILE_STRIDE)),
          inside(arena.take<float>(TILE_ROWS * TILE_STRIDE)) {
        if (!block.transposed) return;
        delta_panels = Panels::take(arena, block.rank, held_rows);
        low_panels = Panels::take(arena, takes_sign ? block.rank : 0, held_rows);
    }

    void open() {}

    void project(Index count) {
        __builtin_memset(block.squares, 0, round_up(count, LANES) * sizeof(float));
        const Index columns = block.job.view.columns;
        for (Index first = 0; first < columns; first += STRETCH) {
            const Box part{first, 0, smaller(STRETCH, columns - first), block.rank};
            const Index next_size = smaller(STRETCH, columns - first - STRETCH);
            block.transposed ? project_down(count, part, next_size) : project_across(count, part, next_size);
        }
    }

    bool needs_squares() const { return block.rules.subsets == Subsets::rows || block.job.between.row_squares; }

    void project_across(Index count, const Box& part, Index next_size) {
        const Index column = part.row, size = part.rows;
        for (Index first = 0; first < count; first += TILE_ROWS) {
            for (Index row = first; row < smaller(count, first + TILE_ROWS); ++row) {
                float* const copy = grads + (row - first) * TILE_STRIDE;
                copy_line(block.grad.line(row, column), size, copy);
                if (needs_squares())
                    block.squares[row] += sum_squares(as_line(copy), block.scales_along(row, column), size);
            }
            const Index left = count - first - TILE_ROWS;
            const Box next = left > 0 ? Box{first + TILE_ROWS, column, smaller(TILE_ROWS, left), size}
                                      : Box{0, column + STRETCH, TILE_ROWS, next_size};
            Prefetchers ahead{{block.grad, next, turns_in(part)}, {}};
            add_to_low(first, {grads, TILE_STRIDE, 1}, part, ahead);
        }
    }

    void project_down(Index count, const Box& part, Index next_size) {
        const Index stride = padded(held_rows);
        for (Index row = 0; row < part.rows; ++row) {
            copy_line(block.grad.line(part.row + row), count, grads + row * stride);
            const float* const scale = block.column_scales(part.row + row);
            if (needs_squares())
                add_squares<1>(as_line(grads + row * stride), scale, 0, round_up(count, LANES), block.squares, 0);
        }
        const Box next{part.row + STRETCH, 0, next_size, count};
        Prefetchers ahead{{block.grad, next, turns_in(part) * divide_up(count, TILE_ROWS)}, {}};
        for (Index first = 0; first < count; first += TILE_ROWS)
            add_to_low(first, {grads + first, 1, stride}, part, ahead);
    }

    static Line<Storage::float32> as_line(float* values) { return {reinterpret_cast<char*>(values)}; }

    void add_to_low(Index row, Rows left, const Box& part, Prefetchers& ahead) {
        multiply(left, basis.down, part, block.low + row * block.low_stride, block.low_stride, part.row > 0, ahead);
    }

    // In stored orientation the product is D P^T, or P D^T where the view is transposed.
    void apply(Index count) {
        if (block.transposed) {
            delta_panels.pack_transposed(block.delta, block.low_stride, 0, count);
            if (takes_sign) low_panels.pack_transposed(block.low, block.low_stride, 0, count);
        }
        const Box& box = block.box;
        for (Index column = 0; column < box.columns; column += STRETCH) {
            const Box part{0, column, block.rank, smaller(STRETCH, box.columns - column)};
            const Index turns = turns_in(part) * (takes_sign ? 2 : 1);
            for (Index first = 0; first < box.rows; first += TILE_ROWS) {
                const Box tile{first, column, smaller(TILE_ROWS, box.rows - first), part.columns};
                Prefetchers ahead{{block.grad, tile, turns}, {block.weight, tile, turns}};
                go_up(block.delta, delta_panels, first, part, changes, ahead);
                if (takes_sign) go_up(block.low, low_panels, first, part, inside, ahead);
                write(tile);
            }
        }
    }

    void go_up(const float* small, const Panels& small_panels, Index row, const Box& part, float* out,
               Prefetchers& ahead) {
        const Rows left = block.transposed ? Rows{basis.rows + row * basis.row_stride, basis.row_stride, 1}
                                           : Rows{small + row * block.low_stride, block.low_stride, 1};
        multiply(left, block.transposed ? small_panels : basis.up, part, out, TILE_STRIDE, false, ahead);
    }

    NOINLINE void write(const Box& tile) {
        const float masked = block.rules.masks_zeros && !takes_sign ? 0 : __builtin_nanf("");  // nothing equals NaN
        auto write_rows = [&](const Rules& rules) INLINE_LAMBDA {
            for (Index row = 0; row < tile.rows; ++row) {
                const float *const up_delta = changes + row * TILE_STRIDE, *const up_low = inside + row * TILE_STRIDE;
                const auto floors = block.along_row(block.sign_floor, tile.row + row, tile.column);
                auto change = [&](Floats grad, Index at, Index) INLINE_LAMBDA {
                    if (rules.state_free == StateFree::none) return load(up_delta + at);
                    if (rules.state_free == StateFree::sign) {
                        const Floats remainder = grad - load(up_low + at);
                        grad = magnitude(remainder) <= floors.read(at) ? Floats{} : sign(remainder);
                    }
                    const Floats sum = multiply_add(rules.state_free_lr_scale, grad, load(up_delta + at));
                    return grad == masked ? Floats{} : sum;
                };
                block.template write_row<false>(rules, tile.row + row, tile.column, tile.columns, change);
            }
        };
        block.rules.template specialise<storage>(write_rows, ADAM_SNSM, ADAM);
    }
};

}  // namespace
