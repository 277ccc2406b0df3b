// What all our kernels share. Each takes one struct, whose fields all have eight bytes, and whose
// twin is in ../src/kernels/. Strides count elements unless their name says bytes.
//
// The simulator executes the PTX. A new instruction needs a line in tests/simgpu/src/ptx/.

#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define HIDDEN __uint_as_float(0xff800000u)  // minus infinity

typedef long long i64;

enum Float { F32, F16, BF16 };

// Read and written by one instruction.
template <int COUNT>
struct alignas(4 * COUNT) Words {
  unsigned at[COUNT];
};

INLINE float from_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE unsigned short to_f16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Of the low half of `bits`.
INLINE float widen(unsigned bits, int type) {
  return type == F16 ? from_f16(bits) : __uint_as_float(bits << 16);
}

INLINE unsigned narrow(float value, int type) {
  if (type == F16) return to_f16(value);
  unsigned bits = __float_as_uint(value);
  unsigned rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return value != value ? 0x7fc0 : rounded;
}

INLINE float load(const void* start, int type, i64 at) {
  return type == F32 ? ((const float*)start)[at] : widen(((const unsigned short*)start)[at], type);
}

INLINE void store(void* start, int type, i64 at, float value) {
  if (type == F32) ((float*)start)[at] = value;
  else ((unsigned short*)start)[at] = narrow(value, type);
}

// COUNT elements, which must be aligned to their whole size, or to 16 bytes.
template <int COUNT>
INLINE void load_run(const void* start, int type, i64 at, float* values) {
  if (type == F32) {
    constexpr int PART = COUNT < 4 ? COUNT : 4;
    UNROLLED for (int first = 0; first < COUNT; first += PART) {
      Words<PART> words = *(const Words<PART>*)((const float*)start + at + first);
      UNROLLED for (int i = 0; i < PART; i++) values[first + i] = __uint_as_float(words.at[i]);
    }
    return;
  }
  // The type is tested once, and not for each element.
  Words<COUNT / 2> words = *(const Words<COUNT / 2>*)((const unsigned short*)start + at);
  if (type == F16) {
    UNROLLED for (int i = 0; i < COUNT; i++) values[i] = widen(words.at[i / 2] >> i % 2 * 16, F16);
  } else {
    UNROLLED for (int i = 0; i < COUNT; i++) values[i] = widen(words.at[i / 2] >> i % 2 * 16, BF16);
  }
}

INLINE unsigned narrow_pair(const float* values, int type) {
  return narrow(values[0], type) | narrow(values[1], type) << 16;
}

template <int COUNT>
INLINE void store_run(void* start, int type, i64 at, const float* values) {
  Words<COUNT / 2> words;
  if (type == F32) {
    UNROLLED for (int i = 0; i < COUNT; i++) ((float*)start)[at + i] = values[i];
    return;
  } else if (type == F16) {
    UNROLLED for (int i = 0; i < COUNT / 2; i++) words.at[i] = narrow_pair(values + 2 * i, F16);
  } else {
    UNROLLED for (int i = 0; i < COUNT / 2; i++) words.at[i] = narrow_pair(values + 2 * i, BF16);
  }
  *(Words<COUNT / 2>*)((unsigned short*)start + at) = words;
}

// 1, 2, 4, 8 or 16 bytes, aligned to that size.
INLINE Words<4> read_bytes(const char* from, int size) {
  if (size == 16) return *(const Words<4>*)from;
  if (size == 8) {
    Words<2> words = *(const Words<2>*)from;
    return {{words.at[0], words.at[1]}};
  }
  if (size == 4) return {{*(const unsigned*)from}};
  if (size == 2) return {{*(const unsigned short*)from}};
  return {{*(const unsigned char*)from}};
}

INLINE void write_bytes(char* to, int size, Words<4> bits) {
  if (size == 16) *(Words<4>*)to = bits;
  else if (size == 8) *(Words<2>*)to = {{bits.at[0], bits.at[1]}};
  else if (size == 4) *(unsigned*)to = bits.at[0];
  else if (size == 2) *(unsigned short*)to = bits.at[0];
  else *to = bits.at[0];
}

// Over the lanes whose numbers differ by multiples of `step`.
INLINE float warp_sum(float value, int step = 1) {
  UNROLLED for (; step < 32; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

INLINE float warp_max(float value) {
  UNROLLED for (int step = 1; step < 32; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

// For kernels with a thread for each item.
INLINE i64 own_item() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

// Takes the innermost index off a flat one.
template <class Index>
INLINE Index peel(Index& flat, i64 count) {
  Index outer = flat / (Index)count, inner = flat - outer * (Index)count;
  flat = outer;
  return inner;
}
