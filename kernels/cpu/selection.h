// A subspace of chosen columns of the view.
#pragma once

#include "block.h"

namespace {

// Where the view is the stored orientation, the chosen elements lie along each row. Their slots rise by one, so a
// vector of the row maps to a run of slots by one permutation.
template <Storage storage>
struct SelectionAcross {
    struct Map {
        Lanes to_low, to_row;
    };

    static constexpr Index held_rows = 1;
    Block<storage> block;
    Map* maps;
    Index* first_slots;

    SelectionAcross(const Job& job, Index batch, const Box& box, char*, Arena& arena)
        : block(job, batch, box, held_rows, arena),
          maps(arena.take<Map>(divide_up(box.columns, LANES))),
          first_slots(arena.take<Index>(divide_up(box.columns, LANES))) {}

    static constexpr uint64_t vector_of(uint64_t column) { return column / LANES; }

    void open() {
        const Index columns = block.box.columns;
        const int32_t* const slots = block.job.slots + block.batch * columns;
        Index next_slot = 0;
        for (Index at = 0; at < columns; at += LANES) {
            Map& map = maps[at / LANES] = {Lanes{} - 1, Lanes{} - 1};
            int32_t chosen = 0;
            for (int32_t lane = 0; lane < smaller(LANES, columns - at); ++lane) {
                if (uint32_t(slots[at + lane]) >= block.rank) continue;
                if (!chosen) next_slot = slots[at + lane];
                map.to_low[chosen] = lane;
                map.to_row[lane] = chosen++;
            }
            first_slots[at / LANES] = next_slot;
            next_slot = smaller(block.rank, next_slot + chosen);
        }
        // A slot may have no column: before the first choice, or where another shard holds it.
        __builtin_memset(block.low, 0, block.low_stride * sizeof(float));
    }

    void project(Index count) {
        if (block.rules.subsets == Subsets::rows) block.sum_row_squares(count);
        const Line<storage> line = block.grad.line(block.current);
        // Each store's surplus lanes are zeros, which the next store overwrites.
        auto select = [&, low = block.low, map = maps, slot = first_slots](Index at, Index lanes) INLINE_LAMBDA {
            store(low + slot[vector_of(at)], permuted(line.read(at, lanes), map[vector_of(at)].to_low));
        };
        for_each_vector(block.box.columns, select);
    }

    void apply(Index) {
        auto write = [&](const Rules& rules) INLINE_LAMBDA {
            const float* const delta = block.delta;
            auto change = [&, map = maps, slot = first_slots](Floats grad, Index at, Index) INLINE_LAMBDA {
                const Lanes to_row = map[vector_of(at)].to_row;
                const Floats up = permuted(load(delta + slot[vector_of(at)]), to_row);
                if (rules.state_free == StateFree::none) return up;
                if (rules.state_free == StateFree::sign) grad = to_row < 0 ? sign(grad) : Floats{};
                return multiply_add(rules.state_free_lr_scale, grad, up);
            };
            block.template write_row<true>(rules, block.current, 0, block.box.columns, change);
        };
        block.rules.template specialise<storage>(write, FRUGAL);
    }
};

// Where the view is transposed, whole stored rows are chosen, and each is a column of the moments.
template <Storage storage>
struct SelectionDown {
    const Index held_rows;
    Block<storage> block;
    const int32_t* slots = nullptr;
    float* values;  // one stored row of G or of up(D)

    SelectionDown(const Job& job, Index batch, const Box& box, char*, Arena& arena)
        : held_rows(box.columns), block(job, batch, box, held_rows, arena), values(arena.take<float>(held_rows)) {}

    bool is_chosen(Index row) const { return uint32_t(slots[row]) < block.rank; }

    Index next_chosen(Index row) const {
        while (++row < block.box.rows && !is_chosen(row)) continue;
        return row;
    }

    void open() {
        slots = block.job.slots + block.batch * block.box.rows;
        __builtin_memset(block.low, 0, held_rows * block.low_stride * sizeof(float));
    }

    void project(Index count) {
        if (block.rules.subsets == Subsets::rows) block.sum_row_squares(count);
        const Index stride = block.low_stride;
        Index later = next_chosen(next_chosen(next_chosen(-1)));
        for (Index row = next_chosen(-1); row < block.box.rows; row = next_chosen(row), later = next_chosen(later)) {
            for (Index at = 0; at < count; at += 16) prefetch(block.grad.line(later).address(at));
            copy_line(block.grad.line(row), count, values);
            copy_strided(values, 1, block.low + slots[row], stride, count);
        }
    }

    void apply(Index count) {
        auto write_rows = [&](const Rules& rules) INLINE_LAMBDA {
            for (Index row = 0; row < block.box.rows; ++row) {
                const bool inside = is_chosen(row);
                if (inside) copy_strided(block.delta + slots[row], block.low_stride, values, 1, count);
                auto change = [&, spread = values](Floats grad, Index at, Index) INLINE_LAMBDA {
                    const Floats up = inside ? load(spread + at) : Floats{};
                    if (rules.state_free == StateFree::none) return up;
                    if (rules.state_free == StateFree::sign) grad = inside ? Floats{} : sign(grad);
                    return multiply_add(rules.state_free_lr_scale, grad, up);
                };
                block.template write_row<true>(rules, row, 0, count, change);
            }
        };
        block.rules.template specialise<storage>(write_rows, FRUGAL);
    }
};

}  // namespace
