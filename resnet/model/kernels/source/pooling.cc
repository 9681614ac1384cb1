#include "pooling.h"

#include <limits>

namespace resnet {
namespace {

struct Pooling {
  Grid input;
  long channels;
  const float* x;
  Activation activation;
  Grid output = input.strided(2);

  // Calls visit(tap, start) for each pixel of a window. A `line` counts the output's rows over all images.
  template <class Visit>
  void for_each_tap(long line, int column, Visit visit) const {
    const long image = line / output.height;
    const int row = line % output.height;
    for (int y = std::max(2 * row - 1, 0); y < std::min(2 * row + 2, input.height); ++y) {
      for (int x = std::max(2 * column - 1, 0); x < std::min(2 * column + 2, input.width); ++x) {
        visit(float(3 * (y - 2 * row) + x - 2 * column), ((image * input.height + y) * input.width + x) * channels);
      }
    }
  }

  // For some channels of a window. A NaN counts as the largest, so that it is not hidden.
  void find_largest(long line, int column, Range some, float* largest, float* taps) const {
    const long width = some.size();
    std::fill_n(largest, width, -std::numeric_limits<float>::infinity());
    for_each_tap(line, column, [&](float tap, long start) {
      const float* values = x + start + some.begin;
      const auto take = [&](auto value, auto& most, auto& place) {
        const auto is_larger = (value > most) | (value != value);
        most = is_larger ? value : most, place = is_larger ? decltype(value){} + tap : place;
      };
      long at = 0;
      for (; at + kLanes <= width; at += kLanes) {
        Vector most = load(largest + at), place = load(taps + at);
        take(activation.of(load(values + at), some.begin + at), most, place);
        store(largest + at, most), store(taps + at, place);
      }
      for (; at < width; ++at) take(activation.of(values[at], some.begin + at), largest[at], taps[at]);
    });
  }
};

constexpr long kGroupChannels = 64;

}  // namespace

void max_pool(ThreadPool& pool, Grid input, long channels, const float* x, Activation activation, float* y) {
  const Pooling pooling{input, channels, x, activation};
  const Grid output = pooling.output;
  pool.for_ranges(long{output.batch} * output.height, 4 * output.width * channels, [&](Range lines) {
    float taps[kGroupChannels] = {};
    for (long line = lines.begin; line < lines.end; ++line) {
      for (int column = 0; column < output.width; ++column) {
        for (long first = 0; first < channels; first += kGroupChannels) {
          float* largest = y + (line * output.width + column) * channels + first;
          pooling.find_largest(line, column, {first, std::min(channels, first + kGroupChannels)}, largest, taps);
        }
      }
    }
  });
}

// Windows overlap, so one thread takes a whole image.
void max_pool_gradient(ThreadPool& pool, Grid input, long channels, const float* x, Activation activation,
                       const float* dy, float* d_active) {
  const Pooling pooling{input, channels, x, activation};
  const Grid output = pooling.output;
  pool.for_each(input.batch, [&](long image) {
    float largest[kGroupChannels], taps[kGroupChannels] = {};
    const long row_floats = input.width * channels;
    for (int row = 0; row < output.height; ++row) {
      const long line = image * output.height + row;
      std::fill_n(d_active + (image * input.height + 2 * row) * row_floats,
                  std::min(2, input.height - 2 * row) * row_floats, 0.f);
      for (int column = 0; column < output.width; ++column) {
        for (long first = 0; first < channels; first += kGroupChannels) {
          const long width = std::min(kGroupChannels, channels - first);
          const float* gradients = dy + (line * output.width + column) * channels + first;
          pooling.find_largest(line, column, {first, first + width}, largest, taps);
          pooling.for_each_tap(line, column, [&](float tap, long start) {
            float* sums = d_active + start + first;
#pragma omp simd
            for (long at = 0; at < width; ++at) {
              const float gradient = gradients[at];
              sums[at] += taps[at] == tap ? gradient : 0;
            }
          });
        }
      }
    }
  });
}

}  // namespace resnet
