// Convolutions of up to three dimensions: their windows as rows for cuBLAS, and depthwise ones.

#include "common.cuh"

struct Axis {
  i64 input, output, taps, stride, padding, dilation;
  i64 step_bytes;  // in the image
};

struct Windows {
  const char* image;
  i64 batch_bytes, channel_bytes;
  Axis axes[3];  // the innermost first
  i64 is_transposed;

  INLINE int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  // The place of the input that a tap of an output meets, or -1 if that is padding.
  INLINE i64 meets(int axis, int output, int tap) const {
    const Axis a = axes[axis];
    const int stride = a.stride, reach = tap * (int)a.dilation - (int)a.padding;
    if (is_transposed && (output - reach) % stride != 0) return -1;
    const int at = is_transposed ? (output - reach) / stride : output * stride + reach;
    return at >= 0 && at < a.input ? at * a.step_bytes : -1;
  }
};

// Fills [position, group, tap, channel], where a position counts through the batch too. If the
// channels are dense, a unit of `size` bytes may stand for several.
struct Gather {
  Windows windows;
  char* target;
  i64 size, groups, channels;
  i64 first_position, items;
};

KERNEL(256) gather_windows(Gather g) {
  const Windows& w = g.windows;
  if (own_item() >= g.items) return;
  unsigned row = own_item(), channel = peel(row, g.channels), tap = peel(row, w.taps());
  i64 from = (peel(row, g.groups) * g.channels + channel) * w.channel_bytes;
  i64 position = g.first_position + row;
  bool is_inside = true;
  UNROLLED for (int axis = 0; axis < 3; axis++) {
    const i64 at = w.meets(axis, peel(position, w.axes[axis].output), peel(tap, w.axes[axis].taps));
    is_inside &= at >= 0;
    from += at;
  }
  const Words<4> zeros = {};
  const char* source = w.image + position * w.batch_bytes + from;
  char* target = g.target + own_item() * g.size;
  write_bytes(target, g.size, is_inside ? read_bytes(source, g.size) : zeros);
}

// Each channel of the image makes `multiplier` of the output's, which is dense.
struct Depthwise {
  Windows windows;
  const void *weights, *bias;  // [channel, tap], and null or [channel]
  void* output;
  i64 type, channels, multiplier, is_channels_last, items;
};

KERNEL(256) depthwise(Depthwise d) {
  const Windows& w = d.windows;
  i64 batch = own_item();
  if (batch >= d.items) return;
  int channel = d.is_channels_last ? peel(batch, d.channels) : 0, place[3];
  UNROLLED for (int axis = 0; axis < 3; axis++) place[axis] = peel(batch, w.axes[axis].output);
  if (!d.is_channels_last) channel = peel(batch, d.channels);

  const char* image = w.image + batch * w.batch_bytes;
  image += channel / (int)d.multiplier * w.channel_bytes;
  float sum = d.bias ? load(d.bias, d.type, channel) : 0;
  i64 tap = (i64)channel * w.taps();
  for (int z = 0; z < w.axes[2].taps; z++) {
    for (int y = 0; y < w.axes[1].taps; y++) {
      const i64 plane = w.meets(2, place[2], z), row = w.meets(1, place[1], y);
      _Pragma("unroll 1") for (int x = 0; x < w.axes[0].taps; x++, tap++) {
        const i64 column = w.meets(0, place[0], x);
        if (plane < 0 || row < 0 || column < 0) continue;
        sum += load(image + plane + row + column, d.type, 0) * load(d.weights, d.type, tap);
      }
    }
  }
  store(d.output, d.type, own_item(), sum);
}
