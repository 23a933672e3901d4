// The update rules, on one vector.
#pragma once

#include "storage.h"

namespace {

constexpr float LOW_LIMIT = 1e30f, ROW_SPIKE = 4;

INLINE Floats saturated(Floats low) {
    low = low > LOW_LIMIT ? splat(LOW_LIMIT) : low;
    low = low < -LOW_LIMIT ? splat(-LOW_LIMIT) : low;
    return low == low ? low : Floats{};
}

// Packed momentum may be stored over the root of its second moment.
INLINE Floats from_relative(Floats stored, Floats second) {
    second = second > __FLT_MAX__ ? splat(__FLT_MAX__) : second;
    return stored * square_root(second < __FLT_MIN__ ? splat(__FLT_MIN__) : second);
}

INLINE Floats to_relative(Floats momentum, Floats second) {
    return momentum / square_root(second < __FLT_MIN__ ? splat(__FLT_MIN__) : second);
}

// The choices that the inner loops branch on.
struct Form {
    Stateful stateful;
    StateFree state_free;
    Subsets subsets;
};

// The forms of the named optimizers at their defaults.
constexpr Form ADAM{Stateful::adam, StateFree::none, Subsets::none};
constexpr Form ADAM_SN{Stateful::sgdm, StateFree::none, Subsets::rows};
constexpr Form RMSPROP_SN{Stateful::none, StateFree::sgd, Subsets::rows};
constexpr Form SIGN{Stateful::none, StateFree::sign, Subsets::none};
constexpr Form ADAM_SNSM{Stateful::sgdm, StateFree::sgd, Subsets::rows};
constexpr Form FRUGAL{Stateful::adam, StateFree::sign, Subsets::none};

struct Rules : Form, Scalars {
    float corrected_scale, root_correction2, subset_weight, weighted_subset_gain, subset_root_correction;

    Rules(const Rule& rule, const Scalars& scalars)
        : Form{rule.stateful, rule.state_free, rule.subsets},
          Scalars(scalars),
          corrected_scale(scale / correction1),
          root_correction2(1 / __builtin_sqrtf(correction2)),
          subset_weight(rule.subset_weight),
          weighted_subset_gain(subset_gain * rule.subset_weight),
          subset_root_correction(1 / __builtin_sqrtf(subset_correction)) {}

    // Calls `body` with a copy of these rules. Each listed form gets a loop of its own, with no branches left in it.
    template <Storage storage, class Body, class... Forms>
    INLINE void specialise(Body body, Forms... forms) const {
        auto runs_as = [&](const Form form) INLINE_LAMBDA {
            if (form.stateful != stateful || form.state_free != state_free || form.subsets != subsets) return false;
            Rules known = *this;
            static_cast<Form&>(known) = form;
            body(known);
            return true;
        };
        if (storage == Storage::any || !(runs_as(forms) || ...)) body(Rules(*this));
    }

    struct RowStep {
        Floats second, step_size, kept;  // the new v, 1 / (sqrt(v) + eps), and what clipping leaves of the gradient
    };

    INLINE RowStep row_step(Floats squares, Floats old, bool clips) const {
        const Floats own = subset_guard * square_root(subset_weight * squares);  // with no guard, 0 or NaN
        Floats added = weighted_subset_gain * squares, kept = splat(1);
        if (clips) {
            const Floats limit = ROW_SPIKE * (subset_root_correction * square_root(old) + eps);
            const Floats root = limit / subset_guard;
            const Lanes is_spike = (own > limit) & (old > 0);
            added = is_spike ? subset_gain * root * root : added;
            kept = is_spike ? limit / own : kept;
            if (masks_zeros) kept = squares == 0 ? Floats{} : kept;
        }
        const Floats second = subset_keep * old + added, root = subset_root_correction * square_root(second);
        return {second, 1.0f / ((own > root ? own : root) + eps), kept};
    }

    // Updates the moments, and returns `scale` times the state-full rule's direction.
    template <class First, class Second>
    INLINE Floats stateful_direction(Floats grad, const First& exp_avg, const Second& exp_avg_sq, Index at,
                                     Index count) const {
        const Floats before = exp_avg.read(at, count);
        const Floats first = multiply_add(gain1, grad, before * beta1);
        exp_avg.write(at, count, stateful == Stateful::lion ? multiply_add(gain2, grad, before * beta2) : first);
        if (stateful == Stateful::sgdm) {
            const Floats direction = first * corrected_scale;
            return nesterov_scale ? multiply_add(nesterov_scale, grad, direction) : direction;  // 0 * inf is NaN
        }
        if (stateful == Stateful::lion) return sign(first) * scale;
        const Floats second = multiply_add(gain2 * grad, grad, exp_avg_sq.read(at, count) * beta2);
        exp_avg_sq.write(at, count, second);
        return first / multiply_add(root_correction2, square_root(second), splat(eps)) * corrected_scale;
    }

    // Updates a second moment that each element has for itself, and returns sqrt(v) + eps.
    template <Storage storage>
    INLINE Floats own_denominator(Floats squares, const Line<storage>& subset_sq, Index at, Index count) const {
        const Floats second = multiply_add(weighted_subset_gain, squares, subset_sq.read(at, count) * subset_keep);
        subset_sq.write(at, count, second);
        return multiply_add(subset_root_correction, square_root(second), splat(eps));
    }

    template <Storage storage>
    INLINE void move_weight(Floats change, const Line<storage>& weight, const Line<storage>* compensation, Index at,
                            Index count) const {
        change = splat(max_step) < change ? splat(max_step) : change;  // NaN stays NaN
        change = splat(-max_step) > change ? splat(-max_step) : change;
        Floats exact = weight.read(at, count);
        if (compensation) exact += compensation->read(at, count);
        exact = multiply_add(-lr, change, exact * decay);
        const Floats stored = weight.write(at, count, exact);
        if (compensation) compensation->write(at, count, exact - stored);
    }
};

}  // namespace
