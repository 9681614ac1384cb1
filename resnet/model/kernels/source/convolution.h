// Convolution of an NHWC batch by an HWIO kernel of odd size, padded by size / 2, and its two gradients.
#pragma once

#include "activation.h"
#include "channel_sums.h"
#include "team.h"
#include "windows.h"

namespace resnet {

extern const char kInstructionSet[];  // that the kernels were compiled for

struct Convolution {
  Grid input;
  int channels, filters, size, stride;

  Grid output() const { return {input.batch, (input.height - 1) / stride + 1, (input.width - 1) / stride + 1}; }
};

// Unless null, `addend` is added to the result, and `sums` are then taken of it.
void convolve(Team& team, const Convolution& shape, const float* x, Activation activation, const float* kernel,
              const float* addend, float* y, ChannelSums* sums);
void input_gradient(Team& team, const Convolution& shape, const float* kernel, const float* dy, float* dx,
                    ChannelSums* sums);
void kernel_gradient(Team& team, const Convolution& shape, const float* x, Activation activation, const float* dy,
                     float* d_kernel);

}  // namespace resnet
