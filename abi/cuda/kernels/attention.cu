// Attention with an online softmax, over strided keys or over pages.

#include "common.cuh"

constexpr int THREADS = 128;        // and the keys in a tile
constexpr int ROWS = THREADS / 32;  // queries that share their keys, and a warp for each
constexpr int MOST_WIDTH = 512;
constexpr int PAGE_TOKENS = 16;
constexpr int UNALIGNED = -1;       // in place of a type, which is then read from the arguments

// [batch, head, position, width], with a dense last dimension. In a cache, a batch is a page.
struct Heads {
  void* start;
  i64 type, batch, head, position;

  INLINE i64 at(i64 b, i64 h, i64 p) const { return b * batch + h * head + p * position; }
};

// Each batch is one token. It sees its sequence up to its own position.
struct Paging {
  const int *positions, *sequences, *page_table;  // null unless the keys lie in pages
  i64 table_rows, table_width, page_count;

  INLINE i64 page(i64 token, int position) const {
    i64 row = sequences[token], column = position / PAGE_TOKENS;
    assert(row >= 0 && row < table_rows && position >= 0 && column < table_width);
    i64 page = page_table[row * table_width + column];
    assert(page >= 0 && page < page_count);
    return page;
  }
};

struct Attention {
  Heads queries, keys, values, output;
  Heads mask, log_sums;  // each may be null
  i64 mask_key_stride;
  const float* sinks;  // null, or for each head one more score, which has no value
  Paging paging;
  Heads new_keys, new_values;  // null, or what goes into the pages first
  i64 batches, kv_heads, group, query_count, key_count, key_width, value_width;
  i64 diagonal, window;  // query i sees `window` keys, up to key i + diagonal
  double scale, soft_cap;
  i64 is_aligned;  // whether keys and values can be read eight at a time
  i64 splits;      // the blocks that share a query's keys
  float* parts;    // what they have summed: [batch, head, query, split, value_width + 4]

  // After a part's sums come its top score, its total weight, and room that aligns it for cuBLAS.
  INLINE float* part(i64 b, i64 h, i64 q) const {
    return parts + ((b * kv_heads * group + h) * query_count + q) * splits * (value_width + 4);
  }
};

// What is added to a score.
INLINE float bias(const Attention& a, i64 mask_row, int last_key, int key) {
  if (key >= a.key_count || key > last_key || last_key - key >= a.window) return HIDDEN;
  return a.mask.start ? load(a.mask.start, a.mask.type, mask_row + key * a.mask_key_stride) : 0;
}

INLINE float score(const Attention& a, float dot, float bias) {
  float scaled = dot * (float)a.scale, cap = a.soft_cap;
  return bias == HIDDEN ? HIDDEN : (cap != 0 ? tanhf(scaled / cap) * cap : scaled) + bias;
}

// exp(score - top), which is 0 for a hidden key even if all are hidden.
INLINE float weight(float score, float top) { return score == HIDDEN ? 0 : expf(score - top); }

// A query that sees no key gives zeros.
INLINE float normalized(float value, float total) { return total == 0 ? 0 : value / total; }

INLINE void store_log_sum(const Attention& a, i64 b, i64 h, i64 q, float top, float total) {
  if (a.log_sums.start) store(a.log_sums.start, F32, a.log_sums.at(b, h, q), top + logf(total));
}

INLINE void finish(const Attention& a, i64 b, i64 h, i64 q, int d, float sum, float top,
                   float total) {
  store(a.output.start, a.output.type, a.output.at(b, h, q) + d, normalized(sum, total));
  if (d == 0) store_log_sum(a, b, h, q, top, total);
}

// Eight elements of a key or a value, with zeros past its width. They are widened only when they
// are used, so that no load waits for the one before.
template <int TYPE>
struct Eight {
  static constexpr bool IS_WIDE = TYPE == F32 || TYPE == UNALIGNED;
  Words<4> words[IS_WIDE ? 2 : 1];

  INLINE void fetch(const Heads& heads, i64 at, int left) {
    if constexpr (TYPE == UNALIGNED) {
      UNROLLED for (int i = 0; i < 8; i++) {
        words[i / 4].at[i % 4] = i < left ? __float_as_uint(load(heads.start, heads.type, at + i)) : 0;
      }
    } else {
      const Words<4>* first = (const Words<4>*)((const char*)heads.start + at * (IS_WIDE ? 4 : 2));
      UNROLLED for (int i = 0; i <= IS_WIDE; i++) words[i] = first[i];
    }
  }
  INLINE float operator[](int i) const {
    if constexpr (IS_WIDE) return __uint_as_float(words[i / 4].at[i % 4]);
    else return widen(words[0].at[i / 2] >> i % 2 * 16, TYPE);
  }
};

struct alignas(16) Shared {
  float queries[ROWS][MOST_WIDTH];
  float weights[THREADS][ROWS];  // scores, until the softmax
  float sums[THREADS * 8];
  i64 values_at[THREADS];  // -1 if no row sees the key
  float rescale[ROWS], top[ROWS], total[ROWS];
};

// Element d of a token's key and value together.
INLINE void write_to_page(const Attention& a, i64 token, i64 page, i64 head, int d) {
  const bool is_key = d < a.key_width;
  const Heads from = is_key ? a.new_keys : a.new_values, to = is_key ? a.keys : a.values;
  if (!is_key) d -= a.key_width;
  const i64 at = to.at(page, head, a.paging.positions[token] % PAGE_TOKENS);
  store(to.start, to.type, at + d, load(from.start, from.type, from.at(token, head, 0) + d));
}

// Blocks cannot wait for each other. So each writes all the new tokens that its own token sees,
// though others write the same values. There are at most THREADS tokens.
INLINE void write_what_is_seen(const Attention& a, i64* pages) {
  const unsigned thread = threadIdx.x, kv_heads = a.kv_heads;
  const unsigned block = blockIdx.x / (((unsigned)a.group + ROWS - 1) / ROWS), own = block / kv_heads;
  if (thread < a.batches) {
    const int position = a.paging.positions[thread];
    const i64 page = a.paging.page(thread, position);
    const bool is_seen = position <= a.paging.positions[own] && page == a.paging.page(own, position);
    pages[thread] = is_seen ? page : -1;
  }
  __syncthreads();
  _Pragma("unroll 1") for (int token = 0; token < a.batches; token++) {
    if (pages[token] < 0) continue;
    _Pragma("unroll 1") for (int d = thread; d < a.key_width + a.value_width; d += THREADS) {
      write_to_page(a, token, pages[token], block % kv_heads, d);
    }
  }
}

template <int TYPE>
INLINE void attend(const Attention& a, Shared& shared) {
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32, split = blockIdx.y;
  const int key_width = a.key_width, value_width = a.value_width, rows = a.query_count * a.group;
  unsigned b = blockIdx.x;
  const int first_row = ROWS * peel(b, (rows + ROWS - 1) / ROWS), kv_head = peel(b, a.kv_heads);
  // Rows past the end repeat the last one, and are not stored.
  auto row = [&](int r) { return min(first_row + r, rows - 1); };
  auto query = [&](int r) { return row(r) / (int)a.group; };
  auto head = [&](int r) { return kv_head * a.group + row(r) % (int)a.group; };

  int last_key[ROWS];
  i64 mask_row[ROWS];
  UNROLLED for (int r = 0; r < ROWS; r++) {
    last_key[r] = a.paging.positions ? a.paging.positions[b] : query(r) + a.diagonal;
    mask_row[r] = a.mask.at(b, head(r), query(r));
  }
  for (int d = lane; d < (key_width + 7) / 8 * 8; d += 32) {
    i64 at = a.queries.at(b, head(warp), query(warp)) + d;
    shared.queries[warp][d] = d < key_width ? load(a.queries.start, a.queries.type, at) : 0;
  }
  __syncthreads();

  // For the values, a thread has eight columns and every `teams`th key.
  const int chunks = (value_width + 7) / 8, teams = THREADS / chunks;
  const int column = thread % chunks * 8, team = thread / chunks;
  const bool has_sink = a.sinks && split == 0;
  float sums[ROWS][8] = {}, top = has_sink ? a.sinks[head(warp)] : HIDDEN, total = has_sink;

  const int start = max(last_key[0] - (int)a.window + 1, 0);
  const int end = min(last_key[ROWS - 1] + 1, (int)a.key_count);
  for (int tile = start + split * THREADS; tile < end; tile += a.splits * THREADS) {
    // A thread scores one key for all rows. A key that none of them sees is not read.
    const int key = tile + thread;
    float biases[ROWS], dots[ROWS] = {};
    bool is_seen = false;
    UNROLLED for (int r = 0; r < ROWS; r++) {
      biases[r] = bias(a, mask_row[r], last_key[r], key);
      is_seen |= biases[r] != HIDDEN;
    }
    shared.values_at[thread] = -1;
    if (is_seen) {
      const i64 batch = a.paging.positions ? a.paging.page(b, key) : b;
      const int position = a.paging.positions ? key % PAGE_TOKENS : key;
      shared.values_at[thread] = a.values.at(batch, kv_head, position);
      _Pragma("unroll (TYPE == UNALIGNED ? 1 : 4)") for (int d = 0; d < key_width; d += 8) {
        Eight<TYPE> keys;
        keys.fetch(a.keys, a.keys.at(batch, kv_head, position) + d, key_width - d);
        UNROLLED for (int i = 0; i < ROWS * 8; i++) {
          dots[i / 8] += shared.queries[i / 8][d + i % 8] * keys[i % 8];
        }
      }
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
      shared.weights[thread][r] = score(a, dots[r], biases[r]);
    }
    if (!__syncthreads_or(is_seen)) continue;

    // A warp brings one row's softmax up to date.
    float new_top = top, added = 0;
    UNROLLED for (int j = lane; j < THREADS; j += 32) {
      new_top = fmaxf(new_top, shared.weights[j][warp]);
    }
    new_top = warp_max(new_top);
    UNROLLED for (int j = lane; j < THREADS; j += 32) {
      added += shared.weights[j][warp] = weight(shared.weights[j][warp], new_top);
    }
    const float rescale = weight(top, new_top);
    total = total * rescale + warp_sum(added);
    top = new_top;
    if (lane == 0) shared.rescale[warp] = rescale;
    __syncthreads();

    UNROLLED for (int i = 0; i < ROWS * 8; i++) sums[i / 8][i % 8] *= shared.rescale[i / 8];
    constexpr int AHEAD = TYPE == UNALIGNED ? 1 : TYPE == F32 ? 4 : 8;  // makes eight loads
    _Pragma("unroll 1") for (int first = team; first < THREADS && team < teams; first += AHEAD * teams) {
      Eight<TYPE> values[AHEAD] = {};
      UNROLLED for (int n = 0; n < AHEAD; n++) {
        const unsigned j = first + n * teams;
        const i64 at = j < THREADS ? shared.values_at[j] : -1;
        if (at >= 0) values[n].fetch(a.values, at + column, value_width - column);
      }
      UNROLLED for (int n = 0; n < AHEAD; n++) {
        const float* weights = shared.weights[(unsigned)(first + n * teams) % THREADS];
        UNROLLED for (int i = 0; i < ROWS * 8; i++) {
          sums[i / 8][i % 8] += weights[i / 8] * values[n][i % 8];
        }
      }
    }
    __syncthreads();
  }

  if (lane == 0) shared.top[warp] = top, shared.total[warp] = total;
  _Pragma("unroll 1") for (int r = 0; r < ROWS && first_row + r < rows; r++) {
    UNROLLED for (int i = 0; i < ROWS * 8; i++) {
      if (i / 8 == r) shared.sums[thread * 8 + i % 8] = sums[i / 8][i % 8];
    }
    __syncthreads();
    for (int d = thread; d < value_width; d += THREADS) {
      float sum = 0;
      for (int t = 0; t < teams; t++) sum += shared.sums[t * chunks * 8 + d];
      if (a.splits == 1) {
        finish(a, b, head(r), query(r), d, sum, shared.top[r], shared.total[r]);
        continue;
      }
      float* part = a.part(b, head(r), query(r)) + split * (value_width + 4);
      part[d] = sum;
      if (d == 0) part[value_width] = shared.top[r], part[value_width + 1] = shared.total[r];
    }
    __syncthreads();
  }
}

// Left to choose how many blocks share a multiprocessor, ptxas spills registers for older cards.
KERNEL(THREADS, 3) attention(Attention a) {
  __shared__ Shared shared;
  if (a.new_keys.start) write_what_is_seen(a, shared.values_at);
  if (!a.is_aligned) attend<UNALIGNED>(a, shared);
  else if (a.keys.type == F32) attend<F32>(a, shared);
  else if (a.keys.type == F16) attend<F16>(a, shared);
  else attend<BF16>(a, shared);
}

// Joins the splits. A thread has one element of the output.
KERNEL(256) merge_splits(Attention a) {
  i64 b = own_item();
  const i64 d = peel(b, a.value_width), q = peel(b, a.query_count);
  const i64 h = peel(b, a.kv_heads * a.group);
  if (b >= a.batches) return;
  const float *parts = a.part(b, h, q), *tops = parts + a.value_width;
  const int step = a.value_width + 4, end = a.splits * step;
  float top = HIDDEN, total = 0, sum = 0;
  for (int at = 0; at < end; at += step) top = fmaxf(top, tops[at]);
  for (int at = 0; at < end; at += step) {
    const float share = weight(tops[at], top);
    total += share * tops[at + 1];
    sum += share * parts[at + d];
  }
  finish(a, b, h, q, d, sum, top, total);
}

// A tile of one batch's keys, between two matmuls of cuBLAS. The second adds to the parts.
struct Softmax {
  Attention a;
  const float* dots;  // [head, query, pitch]
  void* weights;      // the same, of the values' type
  i64 pitch, first_key, keys, is_first;
};

// A warp brings one query's softmax up to date.
KERNEL(256) softmax(Softmax s) {
  const Attention& a = s.a;
  const i64 row = own_item() / 32, q = row % a.query_count, h = row / a.query_count;
  if (h >= a.kv_heads * a.group) return;
  const int lane = threadIdx.x % 32, keys = s.keys, width = a.value_width;
  auto score_of = [&](int at) {
    const float added = bias(a, a.mask.at(0, h, q), q + a.diagonal, s.first_key + at);
    return score(a, s.dots[row * s.pitch + at], added);
  };
  float* part = a.part(0, h, q);
  const float top = !s.is_first ? part[width] : a.sinks ? a.sinks[h] : HIDDEN;
  const float total = s.is_first ? a.sinks != nullptr : part[width + 1];
  float new_top = top, added = 0;
  for (int at = lane; at < keys; at += 32) new_top = fmaxf(new_top, score_of(at));
  new_top = warp_max(new_top);
  for (int at = lane; at < keys; at += 32) {
    const float share = weight(score_of(at), new_top);
    store(s.weights, a.values.type, row * s.pitch + at, share);
    added += share;
  }
  const float rescale = weight(top, new_top), new_total = total * rescale + warp_sum(added);
  for (int d = lane; d < width && !s.is_first; d += 32) part[d] *= rescale;
  if (lane == 0) part[width] = new_top, part[width + 1] = new_total;
}

// A thread puts one element of the new keys and values in its page.
KERNEL(256) write_kv_cache(Attention a) {
  i64 token = own_item();
  const i64 d = peel(token, a.key_width + a.value_width), head = peel(token, a.kv_heads);
  if (token >= a.batches) return;
  write_to_page(a, token, a.paging.page(token, a.paging.positions[token]), head, d);
}

// Fills [head, key, width] from the pages of one token's sequence, `size` bytes to a thread.
struct Gather {
  Attention a;
  char* target;  // each key is followed by its value
  i64 token, first_key, keys, size;
};

KERNEL(256) gather_pages(Gather g) {
  const Attention& a = g.a;
  const int element = a.keys.type == F32 ? 4 : 2, run = (int)g.size / element;
  unsigned head = own_item();
  const int d = run * peel(head, (int)(a.key_width + a.value_width) / run);
  const int key = g.first_key + peel(head, g.keys);
  if (head >= a.kv_heads) return;
  const Heads from = d < a.key_width ? a.keys : a.values;
  const i64 line = from.at(a.paging.page(g.token, key), head, key % PAGE_TOKENS);
  const char* source = (const char*)from.start + (line + d - (d < a.key_width ? 0 : a.key_width)) * element;
  write_bytes(g.target + own_item() * g.size, g.size, read_bytes(source, g.size));
}
