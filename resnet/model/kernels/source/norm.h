// Batch norm's statistics, and the gradient of batch norm followed by ReLU.
// x and its gradient are [pixels, channels]. Sums and means are over the pixels, and give [channels].
#pragma once

#include "activation.h"
#include "channel_sums.h"

namespace resnet {

// A norm is a table [4, channels]. Its rows are the mean, scale = gamma * inverse, offset = beta, and
// inverse = 1 / sqrt(variance + epsilon). The layer's output is relu((x - mean) * scale + offset).
constexpr int kNormRows = 4;
inline Activation activation_in(const float* norm, long channels) {
  return {norm, norm + channels, norm + 2 * channels};
}

// Sums of values and of their squares.
class Moments final : public ChannelSums {
 public:
  Moments(const float* x, long channels) : ChannelSums(x, channels) {}
  // Two rows: the mean and the uncorrected variance.
  void finish(long pixels, float* moments) const;

 private:
  void add_group(const Group& group, Pair* by_channel) const override;
};

// `variance` gets the Bessel-corrected one, for the moving statistics.
void make_norm(const float* moments, long pixels, long channels, const float* gamma, const float* beta, float epsilon,
               float* norm, float* mean, float* variance);

// Those of the batch depend on x; moving ones do not.
enum class Statistics { kOfBatch, kMoving };

// Sums of the gradient g of a norm's output, plain and weighted by x's deviation.
// If a ReLU follows, g is `gradient` where that is open, and else 0.
class NormGradient : public ChannelSums {
 public:
  NormGradient(const float* gradient, const float* x, const float* norm, long channels, bool has_relu = true)
      : ChannelSums(gradient, channels, x), norm_(norm), has_relu_(has_relu) {}
  // `dx` may be the memory of `gradient`, and gets `addend` too unless that is null. With unit = (x - mean) * inverse:
  //   d_beta = sum(g),  d_gamma = sum(g * unit),  dx = scale * (g - (d_beta + unit * d_gamma) / pixels).
  // With moving statistics, dx = scale * g.
  void finish(ThreadPool& pool, long pixels, Statistics statistics, const float* addend, float* dx, float* d_gamma,
              float* d_beta) const;

 protected:
  void add_group(const Group& group, Pair* by_channel) const override;

 private:
  const float* norm_;
  bool has_relu_;
};

}  // namespace resnet
