// Copies between any strides, conversions between floats, and fills.

#include "common.cuh"

constexpr int MOST_AXES = 6;

struct Copy {
  char* target;
  const char* source;  // null for a fill
  i64 value[2];        // of a fill
  i64 size;            // of an element of the target
  i64 target_type, source_type;  // equal unless it converts
  i64 items, rank;
  struct {
    i64 count, target_bytes, source_bytes;
  } axes[MOST_AXES];  // the innermost first
};

KERNEL(256) copy(Copy c) {
  i64 item = own_item(), to = 0, from = 0;
  if (item >= c.items) return;
  UNROLLED for (int axis = 0; axis < MOST_AXES; axis++) {
    if (axis >= c.rank) break;
    i64 index = peel(item, c.axes[axis].count);
    to += index * c.axes[axis].target_bytes;
    from += index * c.axes[axis].source_bytes;
  }
  if (c.target_type != c.source_type) {
    return store(c.target + to, c.target_type, 0, load(c.source + from, c.source_type, 0));
  }
  Words<4> bits;
  UNROLLED for (int i = 0; i < 4; i++) bits.at[i] = c.value[i / 2] >> i % 2 * 32;
  write_bytes(c.target + to, c.size, c.source ? read_bytes(c.source + from, c.size) : bits);
}
