#include "norm.h"

#include <cmath>
#include <vector>

#include "vectors.h"

namespace resnet {
namespace {

constexpr long kGroupPixels = 64;  // summed in float; groups are summed in double
constexpr long kPartsPerThread = 4;

// Two sums for each channel, and room for a thread to work them out.
struct Sums {
  std::vector<double> first, second;
  std::vector<float> group_first, group_second, shift;

  explicit Sums(long channels)
      : first(channels), second(channels), group_first(channels), group_second(channels), shift(channels) {}
};

// Calls add_group(pixels, sums) for each group of pixels, and returns the totals.
template <class AddGroup>
Sums sum_over_pixels(Team& team, Pixels x, AddGroup add_group) {
  const long count = std::min(divide_up(x.count, kGroupPixels), kPartsPerThread * team.size());
  std::vector<Sums> parts(count, Sums(x.channels));
  team.for_each(count, [&](long index) {
    const Range part = Range{0, x.count}.part(index, count);
    Sums& sums = parts[index];
    std::copy_n(x.data + part.begin * x.channels, x.channels, sums.shift.data());
    for (long begin = part.begin; begin < part.end; begin += kGroupPixels) {
      std::fill(sums.group_first.begin(), sums.group_first.end(), 0.f);
      std::fill(sums.group_second.begin(), sums.group_second.end(), 0.f);
      add_group(Range{begin, std::min(part.end, begin + kGroupPixels)}, sums);
    }
  });
  Sums total(x.channels);
  for (const Sums& part : parts) {
    for (long channel = 0; channel < x.channels; ++channel) {
      total.first[channel] += part.first[channel], total.second[channel] += part.second[channel];
    }
  }
  return total;
}

// The processor's own prefetcher stops at each page.
void fetch_ahead(const float* pixel, long channels) {
  constexpr long kAheadFloats = 2048;
  for (long at = 0; at < channels; at += kLineFloats) prefetch(pixel + kAheadFloats + at);
}

float through_relu(float gradient, float x, const Activation& activation, long channel) {
  const float active = normalised(x, activation.mean[channel], activation.scale[channel], activation.offset[channel]);
  return active > 0 ? gradient : 0;
}

}  // namespace

void measure(Team& team, Pixels x, const float* gamma, const float* beta, float epsilon, float* table, float* mean,
             float* variance) {
  const long channels = x.channels;
  // Deviations from the last group's mean are small, so one pass loses nothing to a mean far from zero.
  const Sums total = sum_over_pixels(team, x, [=](Range group, Sums& sums) {
    float *deviations = sums.group_first.data(), *squares = sums.group_second.data(), *shift = sums.shift.data();
    for (long pixel = group.begin; pixel < group.end; ++pixel) {
      const float* values = x.data + pixel * channels;
      fetch_ahead(values, channels);
#pragma omp simd
      for (long channel = 0; channel < channels; ++channel) {
        const float deviation = values[channel] - shift[channel];
        deviations[channel] += deviation, squares[channel] += deviation * deviation;
      }
    }
    const double count = group.size();
    for (long channel = 0; channel < channels; ++channel) {
      const double centre = shift[channel], sum = count * centre + deviations[channel];
      sums.first[channel] += sum;
      sums.second[channel] += squares[channel] + centre * (sum + deviations[channel]);
      shift[channel] = sum * (1 / count);
    }
  });
  for (long channel = 0; channel < channels; ++channel) {
    const double centre = total.first[channel] / x.count;
    const double spread = rectified(total.second[channel] / x.count - centre * centre);
    const double inverse = 1 / std::sqrt(spread + epsilon);
    mean[channel] = table[channel] = centre;
    variance[channel] = spread * x.count / std::max(x.count - 1, 1L);
    table[channels + channel] = gamma[channel] * inverse;
    table[2 * channels + channel] = beta[channel];
    table[3 * channels + channel] = inverse;
  }
}

void norm_gradient(Team& team, Pixels x, const float* table, const float* d_active, const float* addend, float* dx,
                   float* d_gamma, float* d_beta) {
  const long channels = x.channels;
  const Activation activation = activation_in(table, channels);
  const Sums total = sum_over_pixels(team, x, [=](Range group, Sums& sums) {
    float *plain = sums.group_first.data(), *weighted = sums.group_second.data();
    for (long pixel = group.begin; pixel < group.end; ++pixel) {
      const float *values = x.data + pixel * channels, *gradients = d_active + pixel * channels;
      fetch_ahead(values, channels), fetch_ahead(gradients, channels);
#pragma omp simd
      for (long channel = 0; channel < channels; ++channel) {
        const float gradient = through_relu(gradients[channel], values[channel], activation, channel);
        plain[channel] += gradient, weighted[channel] += gradient * (values[channel] - activation.mean[channel]);
      }
    }
    for (long channel = 0; channel < channels; ++channel) {
      sums.first[channel] += plain[channel], sums.second[channel] += weighted[channel];
    }
  });

  std::vector<float> shifts(channels), tilts(channels);
  for (long channel = 0; channel < channels; ++channel) {
    const double inverse = table[3 * channels + channel];
    d_beta[channel] = total.first[channel];
    d_gamma[channel] = total.second[channel] * inverse;
    shifts[channel] = total.first[channel] / x.count;
    tilts[channel] = total.second[channel] * inverse * inverse / x.count;
  }
  team.for_ranges(x.count, channels, [=, shift = shifts.data(), tilt = tilts.data()](Range range) {
    for (long pixel = range.begin; pixel < range.end; ++pixel) {
      const float *values = x.data + pixel * channels, *gradients = d_active + pixel * channels;
      float* results = dx + pixel * channels;
      fetch_ahead(values, channels), fetch_ahead(gradients, channels);
#pragma omp simd
      for (long channel = 0; channel < channels; ++channel) {
        const float gradient = through_relu(gradients[channel], values[channel], activation, channel);
        const float deviation = values[channel] - activation.mean[channel];
        results[channel] = activation.scale[channel] * (gradient - shift[channel] - deviation * tilt[channel]);
      }
      if (!addend) continue;
      fetch_ahead(addend + pixel * channels, channels);
#pragma omp simd
      for (long channel = 0; channel < channels; ++channel) results[channel] += addend[pixel * channels + channel];
    }
  });
}

}  // namespace resnet
