// Batch norm and ReLU, applied to an input as it is read, so that the result is never stored.
#pragma once

#include "vectors.h"

namespace resnet {

template <class Number>
Number normalised(Number x, Number mean, Number scale, Number offset) {
  return (x - mean) * scale + offset;
}

// A NaN stays one, so that the step is seen to be broken.
template <class Number>
Number rectified(Number x) {
  return x < 0 ? Number{} : x;
}

struct Activation {
  const float *mean = nullptr, *scale = nullptr, *offset = nullptr;  // by channel; null for no activation

  float before_relu(float x, long channel) const {
    return normalised(x, mean[channel], scale[channel], offset[channel]);
  }

  float of(float x, long channel) const { return mean ? rectified(before_relu(x, channel)) : x; }

  Vector of(Vector x, long first) const {
    return mean ? rectified(normalised(x, load(mean + first), load(scale + first), load(offset + first))) : x;
  }
};

}  // namespace resnet
