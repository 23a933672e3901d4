// Cuts one matrix of a job into tasks, and runs one of them.
#pragma once

#include "basis.h"
#include "elementwise.h"
#include "few_bits.h"
#include "selection.h"

namespace {

Storage storage_of(const Job& job) {
    if (job.compensation.data || job.correction) return Storage::any;
    if (job.weight.column_stride != 1 || job.grad.column_stride != 1) return Storage::any;
    const bool is_bfloat16 = job.weight.tensor.is_bfloat16;
    if (is_bfloat16 && !job.rule.stochastic_weight) return Storage::any;
    const Tensor state[] = {job.exp_avg, job.exp_avg_sq,
                            job.rule.subsets == Subsets::elements ? job.subset_sq : Tensor{}};
    for (const Tensor& tensor : state) {
        const bool fits = tensor.is_bfloat16 == is_bfloat16 && (!is_bfloat16 || job.rule.stochastic_state);
        if (tensor.data && !fits) return Storage::any;
    }
    if (job.grad.tensor.is_bfloat16 != is_bfloat16) return Storage::any;
    return is_bfloat16 ? Storage::bfloat16 : Storage::float32;
}

// The size of a job's blocks, as the box of its first. None cuts through codes that share a scale.
Box first_block(const Job& job, Index threads) {
    const Index rows = stored_rows(job), columns = stored_columns(job);
    auto across = [&](Index most) { return Box{0, 0, smaller(rows, most), columns}; };
    auto down = [&](Index most) { return Box{0, 0, rows, smaller(columns, most)}; };
    // At most `most`, in whole `unit`s, and few enough that every thread gets some.
    auto share = [&](Index most, Index unit) {
        return smaller(most, round_up(divide_up(job.view.rows, threads), unit));
    };

    if (job.rule.subspace == Subspace::basis)
        return runs_down(job) ? down(share(192, job.weight_scales ? 192 : 96)) : across(share(192, 48));
    const Index even_width = round_up(divide_up(columns, divide_up(columns, 1024)), CODE_BLOCK);
    if (runs_down(job)) return down(share(job.rule.rank ? 256 : even_width, 64));
    const Index width = reduces(job) ? columns : smaller(columns, 1 << 14);
    return {0, 0, smaller(rows, larger(16, (1 << 18) / width)), width};
}

// A matrix's tasks, in order: pack a stretch of the basis, sum the squares of a block, step a block.
// Those of Pass::measure are `Norm`'s, for all of a job's matrices at once.
struct Tasks {
    Box size{};
    Index blocks_across = 1, blocks = 1, packings = 0, preparations;

    Tasks(const Job& job, Index threads, Pass pass) {
        if (pass == Pass::measure) {
            preparations = Norm{job}.parts;
            return;
        }
        size = first_block(job, threads);
        blocks_across = divide_up(stored_columns(job), size.columns);
        blocks = divide_up(stored_rows(job), size.rows) * blocks_across;
        packings = job.rule.subspace == Subspace::basis ? PackedBasis::stretches(job) : 0;
        preparations = packings + (pass == Pass::step && job.rule.sign_tolerance ? blocks : 0);
    }

    Box box(const Job& job, Index block) const {
        const Index row = block / blocks_across * size.rows, column = block % blocks_across * size.columns;
        return {row, column, smaller(size.rows, stored_rows(job) - row),
                smaller(size.columns, stored_columns(job) - column)};
    }
};

// Scratch space that all the tasks of one matrix share.
Index shared_bytes(const Job& job) {
    Arena arena{0};
    if (job.rule.subspace == Subspace::basis) PackedBasis(job, arena);
    return larger(arena.next, job.clip ? Norm::MOST_PARTS * sizeof(double) : 0);
}

// Scratch space that a thread needs for any one task of this job.
Index private_bytes(const Job& job, Index threads) {
    Arena arena{0};
    const Box box = first_block(job, threads);
    if (job.rule.subspace == Subspace::basis) {
        Basis<Storage::any>(job, 0, box, nullptr, arena);
        return larger(arena.next, round_up(PackedBasis::packing_floats(job) * sizeof(float), CACHE_LINE));
    }
    if (job.rule.packed_bits) {
        FewBits<Storage::any>(job, 0, box, nullptr, arena);
    } else if (job.rule.subspace != Subspace::columns) {
        Elementwise<Storage::any>(job, 0, box, nullptr, arena);
    } else if (runs_down(job)) {
        SelectionDown<Storage::any>(job, 0, box, nullptr, arena);
    } else {
        SelectionAcross<Storage::any>(job, 0, box, nullptr, arena);
    }
    return arena.next;
}

struct Task {
    const Job& job;
    Pass pass;
    Index batch;
    char *shared, *scratch;

    PackedBasis packed_basis() const { return {job, Arena{reinterpret_cast<uintptr_t>(shared)}}; }

    void run(const Tasks& tasks, Index task) const {
        if (pass == Pass::measure) return Norm{job}.run(task, reinterpret_cast<double*>(shared));
        if (task < tasks.packings) return packed_basis().pack(job, batch, task, reinterpret_cast<float*>(scratch));
        const bool prepares = task < tasks.preparations;
        const Box box = tasks.box(job, task - (prepares ? tasks.packings : tasks.preparations));
        switch (storage_of(job)) {
            case Storage::float32: return run_block<Storage::float32>(box, prepares);
            case Storage::bfloat16: return run_block<Storage::bfloat16>(box, prepares);
            case Storage::any: return run_block<Storage::any>(box, prepares);
        }
    }

    template <Storage storage>
    void run_block(const Box& box, bool prepares) const {
        if (prepares) return share_row_squares<storage>(box);
        if (job.rule.subspace == Subspace::basis) return step<Basis<storage>>(box);
        if (job.rule.packed_bits) return step<FewBits<storage>>(box);
        if (job.rule.subspace != Subspace::columns) return step<Elementwise<storage>>(box);
        runs_down(job) ? step<SelectionDown<storage>>(box) : step<SelectionAcross<storage>>(box);
    }

    template <Storage storage>
    NOINLINE void share_row_squares(const Box& box) const {
        Arena arena{reinterpret_cast<uintptr_t>(scratch)};
        Block<storage> block(job, batch, box, runs_down(job) ? box.columns : box.rows, arena);
        block.open(Pass::project);
        block.sum_row_squares(block.view_rows);
        __builtin_memcpy(packed_basis().row_squares + block.first_view_row, block.squares,
                         block.view_rows * sizeof(float));
    }

    template <class Kernel>
    NOINLINE void step(const Box& box) const {
        Arena arena{reinterpret_cast<uintptr_t>(scratch)};
        Kernel kernel(job, batch, box, shared, arena);
        auto& block = kernel.block;
        const Index count = kernel.held_rows;
        block.open(pass);
        kernel.open();
        for (; block.current < block.view_rows; block.current += count) {
            pass == Pass::apply ? block.read_direction(count) : kernel.project(count);
            if (pass == Pass::step) block.update(count);
            if (pass == Pass::step && job.rule.sign_tolerance) block.set_sign_floors(count, packed_basis().row_squares);
            pass == Pass::project ? block.write_sums(count) : kernel.apply(count);
        }
    }
};

}  // namespace
