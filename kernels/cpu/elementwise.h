// The rules with no low-rank subspace: AdamW, Subset-Norm and signSGD.
#pragma once

#include "block.h"

namespace {

template <Storage storage>
struct Elementwise {
    const Index held_rows;
    Block<storage> block;

    // One row at a time, so that the update finds in the first-level cache what the sum of squares has just read.
    Elementwise(const Job& job, Index batch, const Box& box, char*, Arena& arena)
        : held_rows(runs_down(job) ? box.columns : 1), block(job, batch, box, held_rows, arena) {}

    void open() {}

    void project(Index count) {
        if (block.rules.subsets == Subsets::rows) block.sum_row_squares(count);
    }

    void apply(Index) {
        const Index first = block.transposed ? 0 : block.current, end = block.transposed ? block.box.rows : first + 1;
        auto write_rows = [&](const Rules& rules) INLINE_LAMBDA {
            for (Index row = first; row < end; ++row) write(rules, row);
        };
        block.rules.template specialise<storage>(write_rows, ADAM, ADAM_SN, RMSPROP_SN, SIGN);
    }

    INLINE void write(const Rules& rules, Index row) {
        const Line<storage> first = block.exp_avg.line(row), second = block.exp_avg_sq.line(row);
        const Index ahead = block.ahead(block.exp_avg);
        auto change = [&](Floats grad, Index at, Index count) INLINE_LAMBDA {
            if (rules.stateful == Stateful::none) {
                return (rules.state_free == StateFree::sign ? sign(grad) : grad) * rules.state_free_lr_scale;
            }
            prefetch(first.address(at) + ahead);
            if (rules.stateful == Stateful::adam) prefetch(second.address(at) + ahead);
            return rules.stateful_direction(grad, first, second, at, count);
        };
        block.template write_row<true>(rules, row, 0, block.box.columns, change);
    }
};

}  // namespace
