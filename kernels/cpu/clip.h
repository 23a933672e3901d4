// A gradient's norm, and the factor that clipping makes of it.
#pragma once

#include "storage.h"

namespace {

// The gradient is summed in parts whose size depends on nothing else, so neither does the norm.
struct Norm {
    static constexpr Index MOST_PARTS = 128, LEAST_PART = 1 << 15, RUN = 1 << 12;

    const Job& job;
    const Index size = job.view.batch * job.view.rows * job.view.columns;
    const Index part_size = larger(LEAST_PART, round_up(divide_up(size, MOST_PARTS), RUN));
    const Index parts = job.clip ? divide_up(size, part_size) : 0;

    template <Storage storage>
    double sum_part(Index part) const {
        const Line<storage> all{job.grad.tensor.data};
        double total = 0;
        for (Index at = part * part_size; at < smaller(size, (part + 1) * part_size); at += RUN)
            total += sum_squares(Line<storage>{all.address(at)}, Scales{}, smaller(RUN, size - at));
        return total;
    }

    // There is a task for each part, and a last one that adds them up.
    void run(Index task, double* sums) const {
        if (task < parts) {
            const bool is_bfloat16 = job.grad.tensor.is_bfloat16;
            sums[task] = is_bfloat16 ? sum_part<Storage::bfloat16>(task) : sum_part<Storage::float32>(task);
            return;
        }
        double total = 0;
        for (Index part = 0; part < parts; ++part) total += sums[part];
        job.clip->norm = __builtin_sqrtf(float(total)) * job.clip->unscale;
    }
};

bool is_skipped(const Job& job) { return job.clip ? !(job.clip->norm <= __FLT_MAX__) : job.skip && *job.skip; }

float clipping_factor(const Clip* clip) {
    if (!clip) return 1;
    const float to_cap = clip->cap / (clip->norm + clip->eps);
    return (to_cap < clip->most ? to_cap : clip->most) * clip->unscale;
}

}  // namespace
