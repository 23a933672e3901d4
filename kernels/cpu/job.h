// What Python hands over. kernels/cpu_jobs.py fills these structs, and a test compares the two field by field.
// The mathematics is that of frugal_opt/backends/reference.py, under the same names.
#pragma once

#include <stdint.h>

using Index = int64_t;

enum class Pass : int64_t { step, project, apply, measure };
enum class Subspace : int64_t { whole, empty, basis, columns };
enum class Stateful : int64_t { none, adam, sgdm, lion };
enum class StateFree : int64_t { none, sgd, sign };
enum class Subsets : int64_t { none, rows, elements };

// Contiguous float32 or bfloat16 values. `data` is null where a rule has no such tensor.
struct Tensor {
    char* data;
    int64_t is_bfloat16;
};

// A batch of matrices in stored orientation. Strides count elements.
struct StridedTensor {
    Tensor tensor;
    Index batch_stride, row_stride, column_stride;
};

struct Rule {
    Subspace subspace;
    Index rank;
    Stateful stateful;
    StateFree state_free;
    Subsets subsets;
    int64_t stochastic_weight, stochastic_state, packed_bits, relative_momentum, correction_bits;
    double subset_weight, sign_tolerance;
};

struct View {
    Index batch, rows, columns;
    int64_t transposed;
    Index start[3];
};

// The build defines STEP_SCALARS as the fields of frugal_opt/specs/scalars.py.
struct Scalars {
    float STEP_SCALARS;
};

// The small tensors that Pass::project writes (Sums) and Pass::apply reads (Direction).
struct Between {
    float *low, *subset_squares, *row_squares;
    const float *delta, *denominator, *sign_floor, *old_subset_sq;
};

// `Job.clip`. Pass::measure writes the norm, and Pass::step follows it.
struct Clip {
    float unscale, cap, eps, most, norm;
};

struct Job {
    StridedTensor weight, grad;
    Tensor exp_avg, exp_avg_sq, subset_sq, compensation, basis;
    int8_t* codes;  // with `packed_bits`, these and their scales stand in for `exp_avg`
    float* code_scales;
    int8_t* correction;       // with `correction_bits`, in place of `compensation`
    uint16_t* weight_scales;  // of a packed weight, which is then contiguous int8
    const int32_t* slots;
    const float* column_scale;  // null without the column guard
    Rule rule;
    View view;
    const Scalars* scalars;
    const bool* skip;  // where it is set, the job writes no weight and no state. It may be null
    Clip* clip;        // it may be null, and is unless the gradient is contiguous
    int64_t noise_key;
    Index moment_start[3];
    Between between;
};

// One build of steps.cpp, for one instruction set.
struct Variant {
    int64_t (*scratch_bytes)(const Job* jobs, Index count, Index threads);
    void (*begin)(const Job* jobs, Index count, Index threads, Pass pass, char* scratch);
    void (*work)(char* scratch);
};
