// Which pixels a convolution reads. Pixels of an NHWC batch are numbered in the order of memory.
#pragma once

#include <algorithm>
#include <vector>

namespace resnet {

constexpr long kOutside = -1;

struct Grid {
  int batch, height, width;

  long pixels() const { return long{batch} * height * width; }
  Grid strided(int stride) const { return {batch, (height - 1) / stride + 1, (width - 1) / stride + 1}; }
};

struct Offset {
  int y, x;
};

// Each pixel of `centres` has a window in `source`: the `taps` around `stride` times its place.
struct Windows {
  Grid centres, source;
  int stride;
  std::vector<Offset> taps;
  int tap_pixels = 1;  // a tap may take in its neighbours to the right, which follow it in memory

  long pixel(int centre, int tap) const {
    const int line = centre / centres.width, image = line / centres.height;
    const int y = line % centres.height * stride + taps[tap].y, x = centre % centres.width * stride + taps[tap].x;
    if (y < 0 || y >= source.height || x < 0 || x >= source.width) return kOutside;
    return (long{image} * source.height + y) * source.width + x;
  }

  // Calls visit(centre, line, x) for a range of centres, without dividing for each. The line is the number of the first
  // pixel in the tap's row, or kOutside; x may lie outside that row.
  template <class Visit>
  void walk(long begin, long end, int tap, Visit visit) const {
    for (long centre = begin; centre < end;) {
      const int line = centre / centres.width, image = line / centres.height;
      const int y = line % centres.height * stride + taps[tap].y;
      const long start = y < 0 || y >= source.height ? kOutside : (long{image} * source.height + y) * source.width;
      const long last = std::min(end, (line + 1L) * centres.width);
      for (long x = centre % centres.width * stride + taps[tap].x; centre < last; ++centre, x += stride)
        visit(centre, start, x);
    }
  }
};

}  // namespace resnet
