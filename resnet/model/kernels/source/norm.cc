#include "norm.h"

#include <cmath>

namespace resnet {
namespace {

float through_relu(float gradient, float x, const Activation& activation, long channel) {
  return activation.before_relu(x, channel) > 0 ? gradient : 0;
}

// Calls loop(passed), where passed is `through_relu` or lets all pass. Each gets a loop of its own.
template <class Loop>
void with_gate(bool has_relu, Loop loop) {
  if (!has_relu) return loop([](float gradient, float, const Activation&, long) { return gradient; });
  loop([](auto... arguments) { return through_relu(arguments...); });
}

}  // namespace

// Deviations from the mean of a few pixels are small, so one pass loses nothing to a mean far from zero.
void Moments::add_group(const Group& group, Pair* by_channel) const {
  const long first = group.columns.begin, width = group.columns.size();
  const long few = std::min(4L, group.pixels.size());
  alignas(64) float centres[kGroupChannels] = {}, deviations[kGroupChannels] = {}, squares[kGroupChannels] = {};
  for (long pixel = group.pixels.begin; pixel < group.pixels.begin + few; ++pixel) {
    for (long at = 0; at < width; ++at) centres[at] += data[pixel * channels + first + at] * (1.f / few);
  }
  for (long pixel = group.pixels.begin; pixel < group.pixels.end; ++pixel) {
    const float* values = data + pixel * channels + first;
    if (!group.is_cached) fetch_ahead(values, width);
    for (long at = 0; at < width; ++at) {
      const float deviation = values[at] - centres[at];
      deviations[at] += deviation, squares[at] += deviation * deviation;
    }
  }
  for (long at = 0; at < width; ++at) {
    const double centre = centres[at], sum = group.pixels.size() * centre + deviations[at];
    by_channel[first + at].first += sum;
    by_channel[first + at].second += squares[at] + centre * (sum + deviations[at]);
  }
}

void Moments::finish(long pixels, float* moments) const {
  for (long channel = 0; channel < channels; ++channel) {
    const auto [sum, squares] = total(channel);
    const double mean = sum / pixels;
    moments[channel] = mean;
    moments[channels + channel] = rectified(squares / pixels - mean * mean);
  }
}

void make_norm(const float* moments, long pixels, long channels, const float* gamma, const float* beta, float epsilon,
               float* norm, float* mean, float* variance) {
  for (long channel = 0; channel < channels; ++channel) {
    const double spread = moments[channels + channel], inverse = 1 / std::sqrt(spread + epsilon);
    mean[channel] = norm[channel] = moments[channel];
    variance[channel] = spread * pixels / std::max(pixels - 1, 1L);
    norm[channels + channel] = gamma[channel] * inverse;
    norm[2 * channels + channel] = beta[channel];
    norm[3 * channels + channel] = inverse;
  }
}

void NormGradient::add_group(const Group& group, Pair* by_channel) const {
  const long first = group.columns.begin, width = group.columns.size();
  const Activation activation = activation_in(norm_ + first, channels);
  alignas(64) float plain[kGroupChannels] = {}, weighted[kGroupChannels] = {};
  for (long pixel = group.pixels.begin; pixel < group.pixels.end; ++pixel) {
    const float *gradients = data + pixel * channels + first, *values = companion + pixel * channels + first;
    if (!group.is_cached) fetch_ahead(values, width), fetch_ahead(gradients, width);
    with_gate(has_relu_, [&](auto passed) {
#pragma omp simd
      for (long at = 0; at < width; ++at) {
        const float gradient = passed(gradients[at], values[at], activation, at);
        plain[at] += gradient, weighted[at] += gradient * (values[at] - activation.mean[at]);
      }
    });
  }
  for (long at = 0; at < width; ++at)
    by_channel[first + at].first += plain[at], by_channel[first + at].second += weighted[at];
}

void NormGradient::finish(ThreadPool& pool, long pixels, Statistics statistics, const float* addend, float* dx,
                          float* d_gamma, float* d_beta) const {
  std::vector<float> shifts(channels), tilts(channels);
  for (long channel = 0; channel < channels; ++channel) {
    const auto [plain, weighted] = total(channel);
    const double inverse = norm_[3 * channels + channel];
    d_beta[channel] = plain;
    d_gamma[channel] = weighted * inverse;
    if (statistics == Statistics::kMoving) continue;
    shifts[channel] = plain / pixels;
    tilts[channel] = weighted * inverse * inverse / pixels;
  }
  pool.for_ranges(pixels, channels, [&](Range range) {
    const Activation activation = activation_in(norm_, channels);
    const float *shift = shifts.data(), *tilt = tilts.data();
    const long width = channels;
    for (long start = range.begin * width; start < range.end * width; start += width) {
      const float *values = companion + start, *gradients = data + start;
      float* results = dx + start;
      fetch_ahead(values, width), fetch_ahead(gradients, width);
      if (results != gradients) fetch_ahead(results, width);
      with_gate(has_relu_, [&](auto passed) {
#pragma omp simd
        for (long at = 0; at < width; ++at) {
          const float gradient = passed(gradients[at], values[at], activation, at);
          results[at] = activation.scale[at] * (gradient - shift[at] - (values[at] - activation.mean[at]) * tilt[at]);
        }
      });
      if (!addend) continue;
      fetch_ahead(addend + start, width);
#pragma omp simd
      for (long at = 0; at < width; ++at) results[at] += addend[start + at];
    }
  });
}

}  // namespace resnet
