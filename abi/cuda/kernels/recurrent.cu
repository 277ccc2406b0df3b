// Layers with a state for each sequence. A thread has one column of one sequence's state, and takes
// that sequence's tokens in order. All floats are f32, and each operand's last dimension is dense.

#include "common.cuh"

struct Slots {
  float* state;
  const int *sequences, *slots;  // [token], and [sequence, 2]: before the call or -1, and after it
  i64 tokens, sequence_count, slot_count, slot_len, offset;

  // The thread's `rows` elements of the sequence's state, which lie `step` apart from `first` on.
  // They are null if the sequence has no token, and otherwise have the values from before the call.
  INLINE float* resume(int sequence, i64 first, int rows, i64 step) const {
    bool has_tokens = false;
    _Pragma("unroll 1") for (int token = 0; token < tokens; token++) {
      assert(sequences[token] >= 0 && sequences[token] < sequence_count);
      has_tokens |= sequences[token] == sequence;
    }
    if (!has_tokens) return nullptr;
    const int source = slots[2 * sequence], target = slots[2 * sequence + 1];
    assert(source >= -1 && source < slot_count && target >= 0 && target < slot_count);
    float* own = state + target * slot_len + offset + first;
    const float* before = state + source * slot_len + offset + first;
    if (source == target) return own;
    _Pragma("unroll 1") for (int row = 0; row < rows; row++) {
      own[row * step] = source < 0 ? 0.0f : before[row * step];
    }
    return own;
  }
};

struct Operand {
  const float* start;
  i64 token_step, head_step;

  INLINE const float* at(i64 token, i64 head) const {
    return start + token * token_step + head * head_step;
  }
};

// The state is [tap, channel], the oldest input first. The weights' tokens are their taps.
struct Convolve {
  Slots slots;
  Operand input, weights;
  float* output;
  i64 channels, taps;
};

KERNEL(128) causal_convolution(Convolve c) {
  i64 sequence = own_item();
  const i64 channel = peel(sequence, c.channels);
  if (sequence >= c.slots.sequence_count) return;
  float* history = c.slots.resume(sequence, channel, c.taps - 1, c.channels);
  if (!history) return;
  for (int token = 0; token < c.slots.tokens; token++) {
    if (c.slots.sequences[token] != sequence) continue;
    float sum = 0;
    _Pragma("unroll 1") for (int tap = 0; tap < c.taps; tap++) {
      const float value = tap + 1 < c.taps ? history[tap * c.channels] : c.input.at(token, 0)[channel];
      sum += value * c.weights.at(tap, 0)[channel];
      if (tap > 0) history[(tap - 1) * c.channels] = value;
    }
    c.output[token * c.channels + channel] = sum;
  }
}

// The state is [head, depth, width]. A step of the decays is 0 where they do not vary.
struct Scan {
  Slots slots;
  Operand queries, keys, values, decays, rates;  // `rates` may be null
  float* output;
  i64 heads, group_len, depth, width, decay_row_step, decay_column_step;
};

KERNEL(64) scan(Scan s) {
  i64 sequence = own_item();
  const i64 column = peel(sequence, s.width), head = peel(sequence, s.heads);
  if (sequence >= s.slots.sequence_count) return;
  float* state = s.slots.resume(sequence, head * s.depth * s.width + column, s.depth, s.width);
  if (!state) return;
  const int group = (int)head / (int)s.group_len;
  for (int token = 0; token < s.slots.tokens; token++) {
    if (s.slots.sequences[token] != sequence) continue;
    const float *query = s.queries.at(token, group), *key = s.keys.at(token, group);
    const float* decay = s.decays.at(token, head) + column * s.decay_column_step;
    float update = s.values.at(token, head)[column], recalled = 0, sum = 0;
    if (s.rates.start) {
      for (int row = 0; row < s.depth; row++) {
        recalled += state[row * s.width] * decay[row * s.decay_row_step] * key[row];
      }
      update = (update - recalled) * *s.rates.at(token, head);
    }
    for (int row = 0; row < s.depth; row++) {
      const float element = state[row * s.width] * decay[row * s.decay_row_step] + key[row] * update;
      state[row * s.width] = element;
      sum += element * query[row];
    }
    s.output[(token * s.heads + head) * s.width + column] = sum;
  }
}
