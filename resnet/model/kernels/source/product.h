// Matrix products whose left side is gathered and activated on the way into the cache.
#pragma once

#include <vector>

#include "activation.h"
#include "channel_sums.h"
#include "team.h"
#include "windows.h"

namespace resnet {

// A row for each pixel; or with `windows`, a row for each window, holding its taps' channels one after another.
struct Matrix {
  const float* data;
  long channels;
  const Windows* windows = nullptr;
  Activation activation = {};
};

// result = left times right, or the transpose of left times right, summed over `depth`.
struct Product {
  Matrix left;
  bool is_transposed;
  Matrix right;  // has no windows
  long rows;
  Range depth;
  float* result;
  const Windows* places = nullptr;  // the pixel that each row goes to, if not the one of its own number
  const float* addend = nullptr;    // laid out as the result
  ChannelSums* sums = nullptr;      // of the result; not together with `places`
};

void multiply(Team& team, const std::vector<Product>& products);

// Into how many ranges to cut the depth of a product with a small result, so that all threads have work.
long depth_parts(const Team& team, long rows, long columns, long depth);

}  // namespace resnet
