// A block: the box of one matrix that one thread projects, updates and applies while it is in cache.
//
// Where a rule reduces along the view's rows, a block holds whole rows of the view. No value depends on how a matrix
// is cut into blocks, and so none depends on the number of threads.
#pragma once

#include "clip.h"
#include "correction.h"
#include "rules.h"

namespace {

// Rows of the tile that a matrix product keeps in registers. Buffers with a row for each row of a block allow for it.
constexpr Index TILE_ROWS = 6;

Index stored_rows(const Job& job) { return job.view.transposed ? job.view.columns : job.view.rows; }
Index stored_columns(const Job& job) { return job.view.transposed ? job.view.rows : job.view.columns; }
bool reduces(const Job& job) { return job.rule.rank || job.rule.subsets == Subsets::rows; }

// Whether blocks are strips of stored columns.
bool runs_down(const Job& job) { return job.view.transposed && reduces(job); }

// A row length for a scratch buffer. Rows a power of two apart would fall into few sets of the cache.
constexpr Index padded(Index size) { return round_up(size, 32) + 16; }

template <Storage storage>
struct Block {
    const Job& job;
    const Rules rules;
    const Index batch;
    const Box box;
    const bool transposed;  // the block's view rows are stored columns
    const Index first_view_row, view_rows, rank, low_stride;
    const bool reads_rows_first;
    const Index ahead_rows;
    const WeightParts parts;

    float factor = 1;  // of the gradient
    Matrix<storage> weight, grad, exp_avg, exp_avg_sq, subset_sq, compensation;

    // These hold the view rows that are being worked on, from `current` on.
    Index current = 0;
    float *low, *delta, *squares, *step_size, *sign_floor, *kept, *old_subset_sq;
    uint32_t* noise_tables[5];

    // Only takes scratch space, for `held_rows` view rows at a time. `open` reads the job's tensors.
    Block(const Job& job, Index batch, const Box& box, Index held_rows, Arena& arena)
        : job(job),
          rules(job.rule, *job.scalars),
          batch(batch),
          box(box),
          transposed(runs_down(job)),
          first_view_row(transposed ? box.column : box.row),
          view_rows(transposed ? box.columns : box.rows),
          rank(job.rule.rank),
          low_stride(padded(rank)),
          reads_rows_first(reduces(job) && !transposed),
          ahead_rows(divide_up(768, box.columns)),
          parts(job, box.columns, arena) {
        low = arena.take<float>(rank ? round_up(held_rows, TILE_ROWS) * low_stride : 0);
        delta = arena.take<float>(rank ? round_up(held_rows, TILE_ROWS) * low_stride : 0);
        squares = arena.take<float>(held_rows);
        step_size = arena.take<float>(held_rows);
        sign_floor = arena.take<float>(held_rows);
        kept = arena.take<float>(held_rows);
        old_subset_sq = arena.take<float>(held_rows);
        const bool noisy = job.rule.stochastic_weight || job.rule.stochastic_state;
        for (uint32_t*& table : noise_tables) table = arena.take<uint32_t>(noisy ? larger(box.columns, rank) : 0);
    }

    void open(Pass pass) {
        grad = Matrix<storage>(job.grad, batch, box);
        if (pass == Pass::project) return;
        factor = clipping_factor(job.clip);
        auto writable = [&](const StridedTensor& whole, Stream stream, const Box& part, bool is_low_rank) {
            Matrix<storage> matrix(whole, batch, part);
            const bool stochastic = stream == Stream::weight ? job.rule.stochastic_weight : job.rule.stochastic_state;
            if (stochastic && matrix.data && (matrix.is_bfloat16 || stream == Stream::weight)) {
                matrix.noise = Noise(noise_tables[int(stream)], uint32_t(job.noise_key), stream,
                                     is_low_rank ? job.moment_start : job.view.start,
                                     job.view.transposed && !is_low_rank, batch, part);
            }
            return matrix;
        };
        auto full_size = [&](const Tensor& tensor, Stream stream) {
            return writable(contiguous(tensor, stored_rows(job), stored_columns(job)), stream, box, false);
        };
        auto moment = [&](const Tensor& tensor, Stream stream) {
            if (!rank) return full_size(tensor, stream);
            return writable(contiguous(tensor, job.view.rows, rank), stream, {first_view_row, 0, view_rows, rank},
                            true);
        };
        weight = writable(job.weight, Stream::weight, box, false);
        compensation = full_size(job.compensation, Stream::compensation);
        if (rules.subsets == Subsets::elements) subset_sq = full_size(job.subset_sq, Stream::subset_sq);
        if (rank && pass == Pass::apply) return;
        exp_avg = moment(job.exp_avg, Stream::exp_avg);
        exp_avg_sq = moment(job.exp_avg_sq, Stream::exp_avg_sq);
    }

    // How many bytes ahead to prefetch: along the row, or in a strip of columns some rows further down.
    INLINE Index ahead(const Matrix<storage>& matrix) const {
        return transposed ? ahead_rows * matrix.row_stride : 2048;
    }

    // Where the current view row lies in a (batch, rows) tensor.
    Index offset() const { return batch * job.view.rows + first_view_row + current; }

    // The column guard's scales from this column of the view on, or null. A block that reduces has all the columns.
    INLINE const float* column_scales(Index column) const {
        return job.column_scale ? job.column_scale + batch * job.view.columns + column : nullptr;
    }

    INLINE Scales scales_along(Index row, Index column) const {
        if (job.view.transposed && job.column_scale) return Scales{nullptr, *column_scales(box.row + row)};
        return Scales{column_scales(box.column + column)};
    }

    void sum_row_squares(Index count) {
        if (!transposed) {
            for (Index row = 0; row < count; ++row)
                squares[row] = sum_squares(grad.line(current + row), scales_along(row, 0), box.columns);
            return;
        }
        __builtin_memset(squares, 0, round_up(count, LANES) * sizeof(float));
        // Several rows at once keep more requests to memory in flight.
        const Index stride = grad.row_stride;
        Index row = 0;
        for (; row + 4 <= box.rows; row += 4)
            add_squares<4>(grad.line(row), column_scales(row), stride, count, squares, 4 * ahead(grad));
        for (; row < box.rows; ++row) add_squares<1>(grad.line(row), column_scales(row), stride, count, squares, 0);
    }

    // The guard may scale a finite spike up until its square overflows.
    INLINE float clipped_squares(float sum) const { return (sum > __FLT_MAX__ ? __FLT_MAX__ : sum) * factor * factor; }

    // From `low` and `squares` to `delta` and `step_size`, through the state.
    INLINE void update(Index count) {
        const bool has_rows = rules.subsets == Subsets::rows;
        const bool clips = has_rows && job.rule.subspace == Subspace::basis && rules.state_free != StateFree::sign &&
                           (rules.subset_guard || rules.masks_zeros);
        if (has_rows) {
            for (Index row = 0; factor != 1 && row < count; ++row) squares[row] = clipped_squares(squares[row]);
            const Line<Storage::float32> seconds = row_subsets();
            for_each_vector(count, [&](Index at, Index lanes) INLINE_LAMBDA {
                const Floats old = seconds.read(at, lanes);
                const Rules::RowStep step = rules.row_step(load(squares + at), old, clips);
                seconds.write(at, lanes, step.second);
                store(step_size + at, step.step_size), store(kept + at, step.kept), store(old_subset_sq + at, old);
            });
        }
        if (rank) update_moments(count, clips);
    }

    // The second moments of the view rows, from the current one on.
    INLINE Line<Storage::float32> row_subsets() const { return {job.subset_sq.data + offset() * sizeof(float)}; }

    NOINLINE void update_moments(Index count, bool clips) {
        const Rules local = rules;
        constexpr Index ahead = 2048;
        for (Index row = 0; row < count; ++row) {
            const Line<storage> first = exp_avg.line(current + row), second = exp_avg_sq.line(current + row);
            float *const low_row = low + row * low_stride, *const delta_row = delta + row * low_stride;
            const float share = clips ? kept[row] : 1;
            if (share == 0) {  // the moments stay as they are
                __builtin_memset(delta_row, 0, round_up(rank, LANES) * sizeof(float));
                continue;
            }
            for_each_vector(rank, [&](Index at, Index lanes) INLINE_LAMBDA {
                prefetch(first.address(at) + ahead);
                if (local.stateful == Stateful::adam) prefetch(second.address(at) + ahead);
                const Floats value = saturated(load(low_row + at) * factor);
                const Floats direction = local.stateful_direction(value * share, first, second, at, lanes);
                const bool has_sgd = local.state_free == StateFree::sgd;
                store(low_row + at, value);
                store(delta_row + at, has_sgd ? multiply_add(-local.state_free_lr_scale, value, direction) : direction);
            });
        }
    }

    // `matrix_squares` has the sum of squares of every view row of the matrix.
    void set_sign_floors(Index count, const float* matrix_squares) {
        double total = 0;
        for (Index row = 0; row < job.view.rows; ++row) total += matrix_squares[row];
        const float mean_row = float(total) / job.view.rows;
        for (Index row = 0; row < count; ++row) {
            const float own = matrix_squares[first_view_row + current + row];
            const float largest = own > mean_row ? own : mean_row;  // NaN anywhere gives NaN, through the mean
            sign_floor[row] = __builtin_sqrtf(largest / job.view.columns) * factor * float(job.rule.sign_tolerance);
        }
    }

    void write_sums(Index count) const {
        const Between& sums = job.between;
        for (Index row = 0, at = offset(); row < count; ++row, ++at) {
            if (sums.low) __builtin_memcpy(sums.low + at * rank, low + row * low_stride, rank * sizeof(float));
            if (sums.subset_squares) sums.subset_squares[at] = squares[row];
            if (sums.row_squares) sums.row_squares[at] = squares[row];
        }
    }

    void read_direction(Index count) {
        const Between& given = job.between;
        for (Index row = 0, at = offset(); row < count; ++row, ++at) {
            if (given.low) __builtin_memcpy(low + row * low_stride, given.low + at * rank, rank * sizeof(float));
            if (given.delta) __builtin_memcpy(delta + row * low_stride, given.delta + at * rank, rank * sizeof(float));
            if (given.denominator) step_size[row] = 1 / given.denominator[at];
            if (given.sign_floor) sign_floor[row] = given.sign_floor[at];
            if (given.old_subset_sq) old_subset_sq[row] = given.old_subset_sq[at];
        }
    }

    // Values, one a view row, as they lie along a stretch of a stored row.
    struct AlongRow {
        const float* each;  // null where the stored row is one view row
        Floats shared;

        INLINE Floats read(Index at) const { return each ? load(each + at) : shared; }
    };

    INLINE AlongRow along_row(const float* values, Index row, Index column) const {
        return transposed ? AlongRow{values + column, {}} : AlongRow{nullptr, splat(values[row - current])};
    }

    // Writes `size` weights of a stored row. `change_of(grad, at, count)` is U before any shared step size.
    template <bool prefetches, class ChangeOf>
    INLINE void write_row(const Rules& local, Index row, Index column, Index size, ChangeOf change_of) const {
        Line<storage> weights = weight.line(row, column);
        const Line<storage> grads = grad.line(row, column);
        WeightParts::Place place{{}, batch * stored_rows(job) + box.row + row, box.column + column, size};
        if constexpr (storage == Storage::any) {
            if (parts.bits) {
                place.visible = weights;
                parts.join(place);
                weights = {reinterpret_cast<char*>(parts.values), sizeof(float)};
            }
        }
        const Line<storage> seconds = subset_sq.line(row, column), errors = compensation.line(row, column);
        const AlongRow steps = local.subsets == Subsets::rows ? along_row(step_size, row, column) : AlongRow{};
        const Scales scales = scales_along(row, column);
        const Floats clipping = splat(factor);
        const bool compensated = storage == Storage::any && compensation.data;
        // Where the gradient's next row is read whole before any of its weights, it is fetched a row further ahead.
        const Index weight_ahead = ahead(weight), grad_ahead = ahead(grad) + (reads_rows_first ? grad.row_stride : 0);
        for_each_vector(size, [&](Index at, Index count) INLINE_LAMBDA {
            if (prefetches) prefetch(weights.address(at) + weight_ahead), prefetch(grads.address(at) + grad_ahead);
            const Floats value = grads.read(at, count) * clipping * scales.read(at, count);
            Floats change = change_of(value, at, count);
            if (local.subsets == Subsets::rows) change *= steps.read(at);
            if (local.subsets == Subsets::elements) change /= local.own_denominator(value * value, seconds, at, count);
            local.move_weight(change, weights, compensated ? &errors : nullptr, at, count);
        });
        if (storage == Storage::any && parts.bits) parts.split(place);
    }
};

}  // namespace
