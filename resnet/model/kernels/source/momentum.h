// The momentum update with weight decay, in one pass over memory.
#pragma once

#include "team.h"

namespace resnet {

struct Moving {
  const float* before;
  float* after;  // may be the same memory
};

// v = (v - pull * w) * momentum + gradient; w -= v * rate.
// It rounds as TensorFlow's ops do, so that ranks with and without these kernels keep equal weights.
void push(Team& team, long count, Moving weights, Moving velocity, const float* gradient, float pull, float momentum,
          float rate);

}  // namespace resnet
