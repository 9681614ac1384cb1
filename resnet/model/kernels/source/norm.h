// Batch norm's statistics, and the gradient of batch norm followed by ReLU.
#pragma once

#include "activation.h"
#include "channel_sums.h"

namespace resnet {

// A norm is a table with a row each for the mean, the scale, the offset and the inverse deviation.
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

// Sums of the gradient that passes the ReLU, plain and weighted by x's deviation.
class NormGradient final : public ChannelSums {
 public:
  NormGradient(float* d_active, const float* x, const float* norm, long channels)
      : ChannelSums(d_active, channels, x), gradient_(d_active), norm_(norm) {}
  // Turns `d_active` into the gradient of x, plus `addend` unless that is null.
  void finish(Team& team, long pixels, const float* addend, float* d_gamma, float* d_beta) const;

 private:
  void add_group(const Group& group, Pair* by_channel) const override;

  float* gradient_;
  const float* norm_;
};

}  // namespace resnet
