// Matrices of eight and four bits a weight: a product with a few rows, and unpacking for cuBLAS.
//
// A block has 16 outputs. A layout stands for four of them, and gives eight inputs at a time: a
// piece. A piece's inputs are runs of RUN, which start 8 apart, and SPAN pieces share their scales.
// `fetch` also takes a span's first piece with a number in that span, which saves arithmetic.
// A weight is (level - OFFSET) * scale + zero.

#include "common.cuh"

constexpr int THREADS = 128, WARPS = THREADS / 32, OUTPUTS = 16, PIECES = THREADS / 4, ROWS = 16;

enum Layout { INT8_ROWS, INT4_TILES, INT8_PANELS, INT4_PANELS, FP4_PANELS };

struct Matrix {
  i64 layout;
  const char* weights;
  i64 outputs, pieces;
  i64 stride_bytes;  // of a row, of eight rows of tiles, or of a panel
  const void* scales;
  i64 scale_type;
  i64 group_shift, word_shift;  // logarithms: of a group's inputs, and of a lane's words in a tile
};

// These two put an integer's bits into a float's. Converting it would take far longer.
INLINE float nibble_plus_128(unsigned word, int nibble) {
  const unsigned bytes = word >> nibble % 2 * 4 & 0x0f0f0f0f;
  return __uint_as_float(__byte_perm(bytes, 0x43000000, 0x7044 | nibble / 2 << 8));
}

INLINE float signed_byte(unsigned word, int byte) {
  return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 | byte)) - 0x800080;
}

// torch's _weight_int8pack_mm: plain rows, and a scale for each.
struct Int8Rows {
  static constexpr int RUN = 8, SPAN = 1, OFFSET = 0, HAS_ZERO = false;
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
  INLINE static int first_input(unsigned piece) { return 8 * piece; }
  INLINE Bits fetch(unsigned piece, int = 0) const {
    return {{rows[0][piece], rows[1][piece], rows[2][piece], rows[3][piece]}};
  }
  INLINE float level(const Bits& bits, int o, int i) const {
    return signed_byte(bits.rows[o].at[i / 4], i % 4);
  }
  INLINE float scale(const Bits&, int o) const { return scales[o]; }
};

// torch's _weight_int4pack_mm: [outputs / 8][tile][8 outputs][4 lanes][words]. Word w of lane l
// has the inputs 32w + 2l + {0, 8, 16, 24} of its tile in its low half, and those after them in
// its high half. Each group has a scale and a zero in bf16: [group][output][2].
struct Int4Tiles {
  static constexpr int RUN = 2, SPAN = 2, OFFSET = 136, HAS_ZERO = true;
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
  INLINE static int first_input(unsigned piece) { return piece / 4 * 32 + piece % 4 * 2; }
  INLINE Bits fetch(unsigned piece, int later = 0) const {
    const unsigned tile = piece / 4 >> word_shift, word = piece / 4 - (tile << word_shift);
    const unsigned* first = words + (((32 * tile + piece % 4) << word_shift) + word);
    Bits bits;
    UNROLLED for (int o = 0; o < 4; o++) bits.words.at[o] = first[(4 * o + later) << word_shift];
    bits.scales = *(const Words<4>*)(scales + (i64)(8 * piece >> group_shift) * outputs);
    return bits;
  }
  INLINE float level(const Bits& bits, int o, int i) const {
    return nibble_plus_128(bits.words.at[o], i / 2 + i % 2 * 4);
  }
  INLINE float scale(const Bits& bits, int o) const { return widen(bits.scales.at[o], BF16); }
  INLINE float zero(const Bits& bits, int o) const { return widen(bits.scales.at[o] >> 16, BF16); }
};

// Package format 2, as the exporter's packing.py gives it. A piece has WORDS words for each output.
template <int WORDS>
struct Panels {
  static constexpr int RUN = 8, SPAN = 4 / WORDS, OFFSET = WORDS == 1 ? 136 : 0, HAS_ZERO = false;
  static constexpr int SCALE_BYTES = 2 * OUTPUTS, BLOCK_BYTES = SCALE_BYTES + 256 * WORDS;
  struct Bits {
    Words<4> words[WORDS];
    Words<2> scales;
  };
  const char* panel;
  i64 quad;

  INLINE Panels(const Matrix& m, unsigned output)
      : panel(m.weights + output / OUTPUTS * m.stride_bytes), quad(output % OUTPUTS / 4) {}
  INLINE static int first_input(unsigned piece) { return 8 * piece; }
  INLINE Bits fetch(unsigned piece, int later = 0) const {
    const char* block = panel + piece / 4 * BLOCK_BYTES;
    const Words<4>* first = (const Words<4>*)(block + SCALE_BYTES) + piece % 4 * WORDS * 4 + quad;
    Bits bits;
    UNROLLED for (int w = 0; w < WORDS; w++) bits.words[w] = first[(later * WORDS + w) * 4];
    bits.scales = ((const Words<2>*)block)[quad];
    return bits;
  }
  INLINE float level(const Bits& bits, int o, int i) const {
    return WORDS == 2 ? signed_byte(bits.words[i / 4 % WORDS].at[o], i % 4)
                      : nibble_plus_128(bits.words[0].at[o], i % 4 * 2 + i / 4);
  }
  INLINE float scale(const Bits& bits, int o) const {
    return widen(bits.scales.at[o / 2] >> o % 2 * 16, F16);
  }
};

// The same with four-bit floats. The scales of a block's second half follow its weights.
struct Fp4Panels : Panels<1> {
  static constexpr int SPAN = 2, OFFSET = 0, LATER_SCALES = BLOCK_BYTES;

  INLINE Fp4Panels(const Matrix& m, unsigned output) : Panels<1>(m, output) {}
  INLINE Bits fetch(unsigned piece, int later = 0) const {
    const char* block = panel + piece / 4 * (BLOCK_BYTES + SCALE_BYTES);
    return {{((const Words<4>*)(block + SCALE_BYTES))[(piece % 4 + later) * 4 + quad]},
            ((const Words<2>*)(block + piece % 4 / 2 * LATER_SCALES))[quad]};
  }
  // The code's bits are those of a tiny float, whose value is then scaled up.
  INLINE float level(const Bits& bits, int o, int i) const {
    const int code = bits.words[0].at[o] << 28 - 4 * (i % 4 * 2 + i / 4);
    return __uint_as_float(code >> 6 & 0x81c00000) * 0x1p127f;
  }
};

template <class L>
INLINE float weight(const L& layout, const typename L::Bits& bits, int o, int i) {
  const float level = layout.level(bits, o, i), scale = layout.scale(bits, o);
  if constexpr (L::HAS_ZERO) return (level - L::OFFSET) * scale + layout.zero(bits, o);
  else return L::OFFSET ? fmaf(level, scale, -L::OFFSET * scale) : level * scale;
}

#define FOR_LAYOUT(layout, call)                                 \
  if (layout == INT8_ROWS) { using L = Int8Rows; call; }         \
  else if (layout == INT4_TILES) { using L = Int4Tiles; call; }  \
  else if (layout == INT8_PANELS) { using L = Panels<2>; call; } \
  else if (layout == FP4_PANELS) { using L = Fp4Panels; call; }  \
  else { using L = Panels<1>; call; }

// A loop that tested the type could not have several loads under way.
#define FOR_TYPE(type, call)                                \
  if (type == F32) { constexpr int TYPE = F32; call; }      \
  else if (type == F16) { constexpr int TYPE = F16; call; } \
  else { constexpr int TYPE = BF16; call; }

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
  i64 parts;  // the blocks for the same outputs. They are neighbours, and so share the cache

  INLINE i64 choice(i64 row) const {
    assert(choices[row] >= 0 && choices[row] < experts);
    return choices[row];
  }
  INLINE Matrix of_expert(i64 expert) const {
    Matrix own = matrix;
    own.weights += expert * expert_bytes;
    return own;
  }
  INLINE const char* row(i64 at) const {
    return (const char*)input.start + at * input.stride * (input.type == F32 ? 4 : 2);
  }
  // Adds up what the warps have.
  INLINE void finish(i64 row, int column, const float* of_warps) const {
    float sum = 0;
    UNROLLED for (int warp = 0; warp < WARPS; warp++) sum += of_warps[warp];
    if (column < matrix.outputs) store(output.start, output.type, row * output.stride + column, sum);
  }
};

template <class L, int TYPE>
INLINE void load_piece(const char* row, unsigned piece, int later, float* inputs) {
  row += (i64)L::first_input(piece) * (TYPE == F32 ? 4 : 2);
  UNROLLED for (int i = 0; i < 8; i += L::RUN) {
    load_run<L::RUN>(row, TYPE, L::first_input(later) + i / L::RUN * 8, inputs + i);
  }
}

// A span of eight outputs.
template <class L>
struct Span {
  typename L::Bits bits[2][L::SPAN];

  INLINE Span(const L* layouts, unsigned span) {
    UNROLLED for (int i = 0; i < 2 * L::SPAN; i++) {
      bits[i % 2][i / 2] = layouts[i % 2].fetch(span * L::SPAN, i / 2);
    }
  }

  // The offset and the scale are applied to the span's sum. So a weight of four bits costs little
  // more than its byte_perm and its product.
  template <int TYPE>
  INLINE void add_to(float* sums, const L* layouts, const char* row, unsigned span) const {
    float inputs[8 * L::SPAN], total;
    UNROLLED for (int s = 0; s < L::SPAN; s++) {
      load_piece<L, TYPE>(row, span * L::SPAN, s, inputs + 8 * s);
    }
    UNROLLED for (int i = 0; i < 8 * L::SPAN; i++) total = i ? total + inputs[i] : inputs[0];
    UNROLLED for (int o = 0; o < 8; o++) {
      const L& layout = layouts[o / 4];
      float dot = L::OFFSET ? -L::OFFSET * total : 0;
      UNROLLED for (int i = 0; i < 8 * L::SPAN; i++) {
        dot += layout.level(bits[o / 4][i / 8], o % 4, i % 8) * inputs[i];
      }
      if constexpr (L::HAS_ZERO) sums[o] += layout.zero(bits[o / 4][0], o % 4) * total;
      sums[o] += layout.scale(bits[o / 4][0], o % 4) * dot;
    }
  }
};

// While a thread multiplies one span, the next is on its way from memory.
template <class L, int TYPE>
INLINE void sum_one_row(const Matrix& m, unsigned output, const char* row, float* sums) {
  constexpr unsigned STEP = THREADS / 2;
  const L layouts[2] = {L(m, output), L(m, output + 4)};
  const unsigned spans = (unsigned)m.pieces / L::SPAN;
  unsigned span = threadIdx.x / 2;
  if (span >= spans) return;
  auto ahead = [&](unsigned steps) { return Span<L>(layouts, min(span + steps * STEP, spans - 1)); };
  Span<L> even = ahead(0), odd = ahead(1);
  _Pragma("unroll 1") do {
    even.template add_to<TYPE>(sums, layouts, row, span);
    even = ahead(2);
    if ((span += STEP) >= spans) break;
    odd.template add_to<TYPE>(sums, layouts, row, span);
    odd = ahead(2);
  } while ((span += STEP) < spans);
}

// A part is a row.
KERNEL(THREADS, 2) matvec_of_one(Matvec p) {
  __shared__ float shared[OUTPUTS][WARPS];
  unsigned panel = blockIdx.x;
  const unsigned thread = threadIdx.x, row = peel(panel, p.parts), own = thread % 2 * 8;
  const Matrix m = p.of_expert(p.choices ? p.choice(row) : 0);
  float sums[8] = {};
  FOR_LAYOUT(m.layout, FOR_TYPE(p.input.type,
    (sum_one_row<L, TYPE>(m, OUTPUTS * panel + own, p.row(row), sums))))
  UNROLLED for (int o = 0; o < 8; o++) {
    const float sum = warp_sum(sums[o], 2);
    if (thread % 32 < 2) shared[own + o][thread / 32] = sum;
  }
  __syncthreads();
  if (thread < OUTPUTS) p.finish(row, OUTPUTS * panel + thread, shared[thread]);
}

struct Batch {
  const char* inputs[ROWS];  // the last one repeats
  int rows[ROWS];
  float sums[ROWS][OUTPUTS][WARPS];
};

// Finds the part's next rows, from `next` on, and gives their count. Each warp finds the same.
INLINE int collect(const Matvec& p, int part, int& next, int* rows) {
  const int lane = threadIdx.x % 32;
  int count = 0;
  while (count < ROWS && next < p.rows) {
    const int row = next + lane;
    const bool is_own = row < p.rows && (p.choices ? p.choice(row) : row / ROWS) == part;
    const unsigned own = __ballot_sync(~0u, is_own);
    const int place = count + __popc(own & ((1u << lane) - 1));
    if (is_own && place < ROWS && threadIdx.x < 32) rows[place] = row;
    next += __popc(__ballot_sync(~0u, place < ROWS));
    count = min(count + __popc(own), ROWS);
  }
  return count;
}

// A thread has four outputs, and unpacks each piece once for all rows.
template <class L, int TYPE>
INLINE void sum_rows(const Matrix& m, int output, const Batch& batch, int count, float* sums) {
  const L layout(m, output);
  const unsigned pieces = m.pieces, first = threadIdx.x / 4;
  if (first >= pieces) return;
  typename L::Bits bits = layout.fetch(first);
  _Pragma("unroll 1") for (unsigned piece = first; piece < pieces; piece += PIECES) {
    float weights[32];
    UNROLLED for (int i = 0; i < 32; i++) weights[i] = weight(layout, bits, i / 8, i % 8);
    bits = layout.fetch(min(piece + PIECES, pieces - 1));
    UNROLLED for (int r = 0; r < ROWS; r++) {
      if (r % 4 == 0 && r >= count) break;
      float inputs[8];
      const char* row = batch.inputs[r];
      __builtin_assume(__isGlobal(row));
      load_piece<L, TYPE>(row, piece, 0, inputs);
      UNROLLED for (int i = 0; i < 32; i++) sums[4 * r + i / 8] += weights[i] * inputs[i % 8];
    }
  }
}

// A part is ROWS rows, or with `choices` all the rows of one expert.
KERNEL(THREADS, 2) matvec_of_many(Matvec p) {
  __shared__ Batch batch;
  unsigned panel = blockIdx.x;
  const int thread = threadIdx.x, part = peel(panel, p.parts), own = thread % 4 * 4;
  const Matrix m = p.of_expert(p.choices ? part : 0);
  for (int next = 0, count; (count = collect(p, part, next, batch.rows)) > 0; __syncthreads()) {
    __syncthreads();
    if (thread < ROWS) batch.inputs[thread] = p.row(batch.rows[min(thread, count - 1)]);
    __syncthreads();
    float sums[ROWS * 4] = {};
    FOR_LAYOUT(m.layout, FOR_TYPE(p.input.type,
      (sum_rows<L, TYPE>(m, OUTPUTS * panel + own, batch, count, sums))))
    UNROLLED for (int i = 0; i < ROWS * 4; i++) {
      if (i % 16 == 0 && i / 4 >= count) break;
      const float sum = warp_sum(sums[i], 4);
      if (thread % 32 < 4) batch.sums[i / 4][own + i % 4][thread / 32] = sum;
    }
    __syncthreads();
    for (int r = thread / OUTPUTS, o = thread % OUTPUTS; r < count; r += THREADS / OUTPUTS) {
      p.finish(batch.rows[r], OUTPUTS * panel + o, batch.sums[r][o]);
    }
  }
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
      UNROLLED for (int i = 0; i < 8; i++) weights[i] = weight(layout, bits, o, i);
      UNROLLED for (int i = 0; i < 8; i += L::RUN) {
        store_run<L::RUN>(u.target.start, u.target.type, at + i / L::RUN * 8, weights + i);
      }
    }
  }
}

KERNEL(THREADS) unpack(Unpack u) { FOR_LAYOUT(u.matrix.layout, unpack_as<L>(u)) }
