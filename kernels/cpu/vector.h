// The widest vector of the instruction set that is being compiled for, on GCC's and Clang's vector extensions.
//
// Every variant is linked into one library. So all code is in an unnamed namespace and uses no C++ library: the linker
// would otherwise be free to keep only the AVX-512 copy of an inline function.
#pragma once

#include "job.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

#if defined(__AVX512F__)
constexpr Index LANES = 16;
#elif defined(__AVX2__)
constexpr Index LANES = 8;
#else
constexpr Index LANES = 4;
#endif
constexpr Index CACHE_LINE = 64;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int32_t Lanes __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

// A packed struct says "unaligned" to both compilers.
template <class Vector>
struct __attribute__((packed)) Unaligned {
    Vector value;
};

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    return static_cast<const Unaligned<Vector>*>(from)->value;
}

template <class Vector>
INLINE void store(void* to, Vector value) {
    static_cast<Unaligned<Vector>*>(to)->value = value;
}

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index size, Index by) { return (size + by - 1) / by; }
constexpr Index round_up(Index size, Index to) { return divide_up(size, to) * to; }

// The first `count` values at an address, with no access beyond them. The other lanes are 0.
#if defined(__AVX512F__)
INLINE Floats load_first(const char* from, Index count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
#elif defined(__AVX2__)
INLINE Floats load_first(const char* from, Index count) {
    const Lanes mask = Lanes{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count);
    return _mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)mask);
}
#else
INLINE Floats load_first(const char* from, Index count) {
    Floats values{};
    UNROLLED for (int lane = 0; lane < LANES; ++lane) values[lane] = lane < count ? load<float>(from + 4 * lane) : 0;
    return values;
}
#endif

INLINE Floats splat(float value) { return value - Floats{}; }

// a * b + c. The compiler is told to contract nothing by itself, so that no result depends on its inlining.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    UNROLLED for (int lane = 0; lane < LANES; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE Floats multiply_add(float a, Floats b, Floats c) { return multiply_add(splat(a), b, c); }

INLINE Floats square_root(Floats value) {
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(value);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(value);
#else
    UNROLLED for (int lane = 0; lane < LANES; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
    return value;
#endif
}

INLINE Floats magnitude(Floats value) { return (Floats)((Bits)value & 0x7FFFFFFF); }

// As in torch, the sign of NaN is 0.
INLINE Floats sign(Floats value) {
    return magnitude(value) > 0.0f ? (Floats)(((Bits)value & 0x80000000) | (Bits)splat(1)) : Floats{};
}

INLINE Floats from_bfloat16(Halves halves) {
#if defined(__AVX512F__)
    return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(__AVX2__)
    return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
    return (Floats)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

INLINE Halves upper_halves(Bits bits) {
    bits >>= 16;
#if defined(__AVX512F__)
    return (Halves)_mm512_cvtepi32_epi16((__m512i)bits);
#elif defined(__AVX2__)
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), _mm256_extracti128_si256((__m256i)bits, 1));
#else
    return __builtin_convertvector(bits, Halves);
#endif
}

INLINE Lanes load_bytes(const int8_t* from) {
#if defined(__AVX512F__)
    return (Lanes)_mm512_cvtepi8_epi32((__m128i)load<Bytes>(from));
#elif defined(__AVX2__)
    return (Lanes)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
    return __builtin_convertvector(load<Bytes>(from), Lanes);
#endif
}

// Each lane is in [-128, 127].
INLINE void store_bytes(int8_t* to, Lanes value) {
#if defined(__AVX512F__)
    store(to, (Bytes)_mm512_cvtepi32_epi8((__m512i)value));
#elif defined(__AVX2__)
    const __m256i whole = (__m256i)value;
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    store(to, int64_t(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves))));
#else
    store(to, __builtin_convertvector(value, Bytes));
#endif
}

INLINE int32_t largest_lane(Lanes value) {
#if defined(__AVX512F__)
    return _mm512_reduce_max_epi32((__m512i)value);
#else
    int32_t largest = value[0];
    UNROLLED for (int lane = 1; lane < LANES; ++lane) largest = value[lane] > largest ? value[lane] : largest;
    return largest;
#endif
}

// Adds the upper half to the lower half until one lane is left.
INLINE float sum_lanes(Floats value) {
#if defined(__AVX512F__)
    const __m256 eight = _mm512_castps512_ps256(value) + (__m256)_mm512_extractf64x4_pd((__m512d)value, 1);
#elif defined(__AVX2__)
    const __m256 eight = value;
#endif
#if defined(__AVX2__)
    const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
#else
    const Floats four = value;
#endif
    return (four[0] + four[2]) + (four[1] + four[3]);
}

// Takes each lane from the lane that `from` names, or 0 where `from` is negative.
INLINE Floats permuted(Floats value, Lanes from) {
#if defined(__AVX512F__)
    const Floats moved = _mm512_permutexvar_ps((__m512i)from, value);
#elif defined(__AVX2__)
    const Floats moved = _mm256_permutevar8x32_ps(value, (__m256i)from);
#else
    Floats moved{};
    UNROLLED for (int lane = 0; lane < LANES; ++lane) moved[lane] = value[from[lane] & (LANES - 1)];
#endif
    return from < 0 ? Floats{} : moved;
}

// Calls `body(at, count)` along [0, size). Only the last count may be under LANES.
template <class Body>
INLINE void for_each_vector(Index size, Body body) {
    Index at = 0;
    for (; at + LANES <= size; at += LANES) body(at, LANES);
    if (at < size) body(at, size - at);
}

INLINE void copy_strided(const float* from, Index from_stride, float* to, Index to_stride, Index count) {
    _Pragma("GCC unroll 4") for (Index at = 0; at < count; ++at) to[at * to_stride] = from[at * from_stride];
}

// Asks for a line to be brought into the second-level cache. Any address is allowed.
INLINE void prefetch(const char* address) { __builtin_prefetch(address, 0, 2); }

// Hands out scratch space, in whole cache lines. Started at 0, it measures how much a constructor takes.
struct Arena {
    uintptr_t next;

    template <class Value>
    Value* take(Index count) {
        const uintptr_t taken = next;
        next += round_up(count * Index(sizeof(Value)), CACHE_LINE);
        return reinterpret_cast<Value*>(taken);
    }
};

}  // namespace
