// As much of CUDA C as aotload's kernels use, for the host. Each GPU thread is a fiber.

#pragma once

#include <immintrin.h>
#include <math.h>

#include <algorithm>
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after the other
#undef assert
#define assert(holds) ((holds) ? void() : fail_assert(#holds))

using std::max, std::min;

struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

void fail_assert(const char* condition);
int __syncthreads_or(int predicate);
float __shfl_xor_sync(unsigned lanes, float value, int flipped_bits);

inline void __syncthreads() { __syncthreads_or(0); }

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float from_f16(unsigned short bits) { return _cvtsh_ss(bits); }
inline unsigned short to_f16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
