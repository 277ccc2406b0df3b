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
  i64 batches, kv_heads, group, query_count, key_count, key_width, value_width;
  i64 diagonal, window;  // query i sees `window` keys, up to key i + diagonal
  double scale, soft_cap;
  i64 is_aligned;  // whether keys and values can be read eight at a time
  i64 splits;      // the blocks that share a query's keys
  float* parts;    // what they have summed: [batch, head, query, split, value_width + 2]

  INLINE float* part(i64 b, i64 h, i64 q) const {
    return parts + ((b * kv_heads * group + h) * query_count + q) * splits * (value_width + 2);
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

// Eight elements of a key or a value, with zeros past its width.
template <int TYPE>
INLINE void load_eight(const Heads& heads, i64 at, int left, float* values) {
  if constexpr (TYPE == UNALIGNED) {
    UNROLLED for (int i = 0; i < 8; i++) {
      values[i] = i < left ? load(heads.start, heads.type, at + i) : 0;
    }
  } else {
    load_run<8>(heads.start, TYPE, at, values);
  }
}

struct alignas(16) Shared {
  float queries[ROWS][MOST_WIDTH];
  float weights[THREADS][ROWS];  // scores, until the softmax
  float sums[THREADS * 8];
  i64 values_at[THREADS];  // -1 if no row sees the key
  float rescale[ROWS], top[ROWS], total[ROWS];
};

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
        float keys[8];
        load_eight<TYPE>(a.keys, a.keys.at(batch, kv_head, position) + d, key_width - d, keys);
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
    _Pragma("unroll (TYPE == UNALIGNED ? 1 : 4)")
    for (int j = team; j < THREADS && team < teams; j += teams) {
      float values[8] = {};
      const i64 at = shared.values_at[j];
      if (at >= 0) load_eight<TYPE>(a.values, at + column, value_width - column, values);
      UNROLLED for (int i = 0; i < ROWS * 8; i++) {
        sums[i / 8][i % 8] += shared.weights[j][i / 8] * values[i % 8];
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
      float* part = a.part(b, head(r), query(r)) + split * (value_width + 2);
      part[2 + d] = sum;
      if (d == 0) part[0] = shared.top[r], part[1] = shared.total[r];
    }
    __syncthreads();
  }
}

// Left to choose how many blocks share a multiprocessor, ptxas spills registers for older cards.
KERNEL(THREADS, 3) attention(Attention a) {
  __shared__ Shared shared;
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
  const float* parts = a.part(b, h, q);
  const int step = a.value_width + 2, end = a.splits * step;
  float top = HIDDEN, total = 0, sum = 0;
  for (int at = 0; at < end; at += step) top = fmaxf(top, parts[at]);
  for (int at = 0; at < end; at += step) {
    const float share = weight(parts[at], top);
    total += share * parts[at + 1];
    sum += share * parts[at + 2 + d];
  }
  finish(a, b, h, q, d, sum, top, total);
}

// Between two matmuls of cuBLAS, for one batch. Both are [head, query, pitch].
struct Softmax {
  Attention a;
  float* dots;
  void* weights;  // of the values' type
  i64 pitch;
};

// A warp has one query.
KERNEL(256) softmax(Softmax s) {
  const Attention& a = s.a;
  const i64 row = own_item() / 32, q = row % a.query_count, h = row / a.query_count;
  if (h >= a.kv_heads * a.group) return;
  const int lane = threadIdx.x % 32, keys = a.key_count;
  float *scores = s.dots + row * s.pitch, top = HIDDEN, total = 0;
  for (int key = lane; key < keys; key += 32) {
    scores[key] = score(a, scores[key], bias(a, a.mask.at(0, h, q), q + a.diagonal, key));
    top = fmaxf(top, scores[key]);
  }
  top = warp_max(top);
  for (int key = lane; key < keys; key += 32) total += weight(scores[key], top);
  total = warp_sum(total);
  for (int key = lane; key < keys; key += 32) {
    const float share = normalized(weight(scores[key], top), total);
    store(s.weights, a.values.type, row * s.pitch + key, share);
  }
  if (lane == 0) store_log_sum(a, 0, h, q, top, total);
}

// Puts new keys and values in their pages.
struct Remember {
  Attention a;
  Heads keys, values;
};

// A thread has one element.
KERNEL(256) remember(Remember r) {
  const Attention& a = r.a;
  i64 token = own_item();
  i64 d = peel(token, a.key_width + a.value_width), h = peel(token, a.kv_heads);
  if (token >= a.batches) return;
  const bool is_key = d < a.key_width;
  const Heads from = is_key ? r.keys : r.values, to = is_key ? a.keys : a.values;
  if (!is_key) d -= a.key_width;
  const int position = a.paging.positions[token];
  const i64 at = to.at(a.paging.page(token, position), h, position % PAGE_TOKENS);
  store(to.start, to.type, at + d, load(from.start, from.type, from.at(token, h, 0) + d));
}
