// Which pixels a convolution reads. Pixels of an NHWC batch are numbered in the order of memory.
#pragma once

#include <vector>

namespace resnet {

constexpr long kOutside = -1;

struct Grid {
  int batch, height, width;

  long pixels() const { return long{batch} * height * width; }
};

struct Offset {
  int y, x;
};

// Each pixel of `centres` has a window in `source`: the `taps` around `stride` times its place.
struct Windows {
  Grid centres, source;
  int stride;
  std::vector<Offset> taps;

  long pixel(int centre, int tap) const {
    const int line = centre / centres.width, image = line / centres.height;
    const int y = line % centres.height * stride + taps[tap].y, x = centre % centres.width * stride + taps[tap].x;
    if (y < 0 || y >= source.height || x < 0 || x >= source.width) return kOutside;
    return (long{image} * source.height + y) * source.width + x;
  }
};

}  // namespace resnet
