// 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products for 16 outputs, not 144.
#pragma once

#include "convolution.h"

namespace resnet::winograd {

// Whether it applies, and saves more than its transforms cost.
bool suits(const Convolution& shape);
void convolve(Team& team, const Convolution& shape, const float* x, Activation activation, const float* kernel,
              const float* addend, float* y);
void kernel_gradient(Team& team, const Convolution& shape, const float* x, Activation activation, const float* dy,
                     float* d_kernel);

}  // namespace resnet::winograd
