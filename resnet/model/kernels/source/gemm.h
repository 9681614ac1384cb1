// Matrix multiplication (GEMM). The left side is gathered (an implicit im2col) and activated as it is packed.
#pragma once

#include <vector>

#include "activation.h"
#include "arithmetic.h"
#include "channel_sums.h"
#include "thread_pool.h"
#include "tile.h"
#include "windows.h"

namespace resnet {

// A row for each pixel; or with `windows`, a row for each window, holding its taps' channels one after another.
struct Matrix {
  const float* data;
  long channels;
  const Windows* windows = nullptr;
  Activation activation = {};
  long panel_step = 0;  // above 0 for a right side that is packed already
};

// A packed matrix is a row of panels, each of `depth` rows of words and kTileColumns columns.
// An odd number of cache lines apart, panels do not evict each other.
constexpr long panel_step(long depth) { return round_up(depth * kTileColumns, 2 * kLineFloats) + kLineFloats; }
constexpr long packed_floats(long depth, long columns) { return divide_up(columns, kTileColumns) * panel_step(depth); }
constexpr long packed_place(long depth, long k, long column) {
  return column / kTileColumns * panel_step(depth) + k * kTileColumns + column % kTileColumns;
}
inline Matrix packed_matrix(const float* data, long depth, long columns) {
  return {data, columns, nullptr, {}, panel_step(depth)};
}
// The rows of words that a depth takes. In float32 it is the same number.
long packed_depth(Arithmetic arithmetic, long depth);
// Fills the panels of `columns`, which start with a panel. Element (k, n) is from[k * step + n].
void pack(Arithmetic arithmetic, const float* from, long step, long depth, Range columns, float* to);

// result[m, n] = epilogue(sum over k in `depth` of left[m, k] * right[k, n]), with left[k, m] if transposed.
// The result has `rows` rows and right.channels columns.
struct Gemm {
  Arithmetic arithmetic;
  Matrix left;
  bool is_transposed;
  Matrix right;  // has no windows; if it is packed, `depth` is all of it
  long rows;
  Range depth;
  float* result;
  const Windows* places = nullptr;  // the pixel that each row goes to, if not the one of its own number
  Epilogue epilogue = {};
  ChannelSums* sums = nullptr;  // of the result; not together with `places`
};

void multiply(ThreadPool& pool, const std::vector<Gemm>& gemms);
// On the calling thread, for a job that is one of many.
void multiply_alone(const Gemm& gemm);

// Into how many ranges to cut the depth of a product with a small result, so that all threads have work.
long depth_parts(const ThreadPool& pool, long rows, long columns, long depth);

}  // namespace resnet
