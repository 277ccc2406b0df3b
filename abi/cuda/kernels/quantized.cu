// Matrices of eight and four bits a weight: a product with a few rows, and unpacking for cuBLAS.
//
// A block has 16 outputs. A thread has four of them, and takes eight inputs at a time: a piece.
// A layout says where a piece's bits lie. Its inputs are runs of RUN, which start 8 apart.

#include "common.cuh"

constexpr int THREADS = 256, OUTPUTS = 16, PIECES = THREADS / 4;

enum Layout { INT8_ROWS, INT4_TILES, INT8_PANELS, INT4_PANELS };

struct Matrix {
  i64 layout;
  const char* weights;
  i64 outputs, pieces;
  i64 stride_bytes;  // of a row, of eight rows of tiles, or of a panel
  const void* scales;
  i64 scale_type;
  i64 group_shift, word_shift;  // logarithms: of a group's inputs, and of a lane's words in a tile
};

// The bits of `word` under `mask`, less `offset`. Converting an integer would take far longer.
INLINE float number(unsigned word, unsigned mask, int offset) {
  return __uint_as_float(0x4b000000 | (word & mask)) - (float)(0x800000 + offset);
}

INLINE float signed_byte(unsigned word, int byte) {
  return number((word ^ 0x80808080) >> 8 * byte, 255, 128);
}

// torch's _weight_int8pack_mm: plain rows, and a scale for each.
struct Int8Rows {
  static constexpr int RUN = 8;
  struct Bits {
    Words<2> rows[4];
  };
  const Words<2>* rows[4];
  float scales[4];

  INLINE Int8Rows(const Matrix& m, int output) {
    UNROLLED for (int o = 0; o < 4; o++) {
      const int row = min(output + o, (int)m.outputs - 1);
      rows[o] = (const Words<2>*)(m.weights + row * m.stride_bytes);
      scales[o] = load(m.scales, m.scale_type, row);
    }
  }
  INLINE static int first_input(int piece) { return 8 * piece; }
  INLINE Bits fetch(int piece) const {
    return {{rows[0][piece], rows[1][piece], rows[2][piece], rows[3][piece]}};
  }
  INLINE float weight(const Bits& bits, int o, int i) const {
    return signed_byte(bits.rows[o].at[i / 4], i % 4) * scales[o];
  }
};

// torch's _weight_int4pack_mm: [outputs / 8][tile][8 outputs][4 lanes][words]. Word w of lane l
// has the inputs 32w + 2l + {0, 8, 16, 24} of its tile in its low half, and those after them in
// its high half. Each group has a scale and a zero in bf16: [group][output][2].
struct Int4Tiles {
  static constexpr int RUN = 2;
  struct Bits {
    Words<4> words, scales;
  };
  const unsigned *words, *scales;
  int outputs, group_shift, word_shift;

  INLINE Int4Tiles(const Matrix& m, int output)
      : outputs(m.outputs), group_shift(m.group_shift), word_shift(m.word_shift) {
    output = min(output, outputs - 4);
    words = (const unsigned*)(m.weights + output / 8 * m.stride_bytes);
    words += output % 8 * 4 << word_shift;
    scales = (const unsigned*)m.scales + output;
  }
  INLINE static int first_input(int piece) { return piece / 4 * 32 + piece % 4 * 2; }
  INLINE Bits fetch(int piece) const {
    const int tile = piece / 4 >> word_shift, word = piece / 4 - (tile << word_shift);
    Bits bits;
    UNROLLED for (int o = 0; o < 4; o++) {
      bits.words.at[o] = words[((32 * tile + 4 * o + piece % 4) << word_shift) + word];
    }
    bits.scales = *(const Words<4>*)(scales + (i64)(8 * piece >> group_shift) * outputs);
    return bits;
  }
  INLINE float weight(const Bits& bits, int o, int i) const {
    const float level = number(bits.words.at[o] >> (i / 2 * 4 + i % 2 * 16), 15, 8);
    return level * widen(bits.scales.at[o], BF16) + widen(bits.scales.at[o] >> 16, BF16);
  }
};

// Package format 2, as docs/export.md gives it. A piece has WORDS words for each output.
template <int WORDS>
struct Panels {
  static constexpr int RUN = 8, SCALE_BYTES = 2 * OUTPUTS, BLOCK_BYTES = SCALE_BYTES + 256 * WORDS;
  struct Bits {
    Words<4> words[WORDS];
    Words<2> scales;
  };
  const char* panel;
  int quad;

  INLINE Panels(const Matrix& m, int output)
      : panel(m.weights + output / OUTPUTS * m.stride_bytes), quad(output % OUTPUTS / 4) {}
  INLINE static int first_input(int piece) { return 8 * piece; }
  INLINE Bits fetch(int piece) const {
    const char* block = panel + piece / 4 * BLOCK_BYTES;
    Bits bits;
    UNROLLED for (int w = 0; w < WORDS; w++) {
      bits.words[w] = ((const Words<4>*)(block + SCALE_BYTES))[(piece % 4 * WORDS + w) * 4 + quad];
    }
    bits.scales = ((const Words<2>*)block)[quad];
    return bits;
  }
  INLINE float weight(const Bits& bits, int o, int i) const {
    const float level = WORDS == 2 ? signed_byte(bits.words[i / 4 % WORDS].at[o], i % 4)
                                   : number(bits.words[0].at[o] >> (i % 4 * 8 + i / 4 * 4), 15, 8);
    return level * widen(bits.scales.at[o / 2] >> o % 2 * 16, F16);
  }
};

#define FOR_LAYOUT(layout, call)                                 \
  if (layout == INT8_ROWS) { using L = Int8Rows; call; }         \
  else if (layout == INT4_TILES) { using L = Int4Tiles; call; }  \
  else if (layout == INT8_PANELS) { using L = Panels<2>; call; } \
  else { using L = Panels<1>; call; }

struct Rows {
  void* start;
  i64 type, stride;
};

// With `choices`, a row meets the matrix of its own expert.
struct Matvec {
  Matrix matrix;
  Rows input, output;  // the input has whole pieces, aligned to 16 bytes
  i64 rows;
  const i64* choices;
  i64 experts, expert_bytes;
};

// AHEAD pieces are on their way from memory at once.
template <class L, int ROWS, int AHEAD>
INLINE void multiply(const Matvec& p, float (*shared)[ROWS][OUTPUTS]) {
  const int thread = threadIdx.x, quad = thread % 4, pieces = p.matrix.pieces;
  unsigned block = blockIdx.x;
  const int first_output = OUTPUTS * peel(block, (p.matrix.outputs + OUTPUTS - 1) / OUTPUTS);
  const i64 first_row = (i64)block * ROWS;
  Matrix matrix = p.matrix;
  if (p.choices) {
    assert(p.choices[first_row] >= 0 && p.choices[first_row] < p.experts);
    matrix.weights += p.choices[first_row] * p.expert_bytes;
  }
  const L layout(matrix, first_output + 4 * quad);

  float sums[ROWS][4] = {};
  _Pragma("unroll 1") for (int first = thread / 4; first < pieces; first += AHEAD * PIECES) {
    typename L::Bits bits[AHEAD];
    UNROLLED for (int n = 0; n < AHEAD; n++) {
      bits[n] = layout.fetch(min(first + n * PIECES, pieces - 1));
    }
    UNROLLED for (int n = 0; n < AHEAD; n++) {
      const int piece = first + n * PIECES;
      if (piece >= pieces) break;
      float weights[32];
      UNROLLED for (int i = 0; i < 32; i++) weights[i] = layout.weight(bits[n], i / 8, i % 8);
      UNROLLED for (int r = 0; r < ROWS; r++) {
        if (ROWS > 1 && first_row + r >= p.rows) break;
        const i64 at = (first_row + r) * p.input.stride + L::first_input(piece);
        float inputs[8];
        UNROLLED for (int i = 0; i < 8; i += L::RUN) {
          load_run<L::RUN>(p.input.start, p.input.type, at + i / L::RUN * 8, inputs + i);
        }
        UNROLLED for (int i = 0; i < 32; i++) sums[r][i / 8] += weights[i] * inputs[i % 8];
      }
    }
  }

  UNROLLED for (int i = 0; i < ROWS * 4; i++) {
    const float sum = warp_sum(sums[i / 4][i % 4], 4);
    if (thread % 32 < 4) shared[thread / 32][i / 4][4 * quad + i % 4] = sum;
  }
  __syncthreads();
  const int r = thread / OUTPUTS, output = first_output + thread % OUTPUTS;
  if (r >= ROWS || first_row + r >= p.rows || output >= matrix.outputs) return;
  float sum = 0;
  UNROLLED for (int warp = 0; warp < THREADS / 32; warp++) sum += shared[warp][r][thread % OUTPUTS];
  store(p.output.start, p.output.type, (first_row + r) * p.output.stride + output, sum);
}

KERNEL(THREADS) matvec_of_one(Matvec p) {
  __shared__ float shared[THREADS / 32][1][OUTPUTS];
  FOR_LAYOUT(p.matrix.layout, (multiply<L, 1, 4>(p, shared)))
}

KERNEL(THREADS) matvec_of_eight(Matvec p) {
  __shared__ float shared[THREADS / 32][8][OUTPUTS];
  FOR_LAYOUT(p.matrix.layout, (multiply<L, 8, 1>(p, shared)))
}

// The weights of the outputs from `first_output` on, or with `indices` those of one for each block.
struct Unpack {
  Matrix matrix;
  Rows target;  // with room for whole pieces, aligned to 16 bytes
  i64 first_output;
  const i64* indices;
};

template <class L>
INLINE void unpack_as(const Unpack& u) {
  const i64 wanted = u.indices ? u.indices[blockIdx.x] : u.first_output + blockIdx.x * OUTPUTS;
  assert(wanted >= 0 && wanted < u.matrix.outputs);
  const int output = wanted / OUTPUTS * OUTPUTS + threadIdx.x % 4 * 4;
  const L layout(u.matrix, output);
  const int first = blockIdx.y * PIECES + threadIdx.x / 4;
  for (int piece = first; piece < u.matrix.pieces; piece += gridDim.y * PIECES) {
    const typename L::Bits bits = layout.fetch(piece);
    UNROLLED for (int o = 0; o < 4; o++) {
      if (u.indices ? output + o != wanted : output + o >= u.matrix.outputs) continue;
      const i64 row = u.indices ? blockIdx.x : output + o - u.first_output;
      const i64 at = row * u.target.stride + L::first_input(piece);
      float weights[8];
      UNROLLED for (int i = 0; i < 8; i++) weights[i] = layout.weight(bits, o, i);
      UNROLLED for (int i = 0; i < 8; i += L::RUN) {
        store_run<L::RUN>(u.target.start, u.target.type, at + i / L::RUN * 8, weights + i);
      }
    }
  }
}

KERNEL(THREADS) unpack(Unpack u) { FOR_LAYOUT(u.matrix.layout, unpack_as<L>(u)) }
