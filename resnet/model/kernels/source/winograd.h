// 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products for 16 outputs, not 144.
//
// For each 6x6 patch d of the input and 3x3 filter g, a 4x4 tile of the output is A^T [(G g G^T) * (B^T d B)] A, where
// * is taken element by element. Summed over channels, that is 36 GEMMs of [tiles, channels] by [channels, filters].
// The tensors have the shapes and meanings of convolution.h. The epilogue's function is not GELU.
#pragma once

#include "convolution.h"

namespace resnet::winograd {

bool applies(const Convolution& shape);
// Whether it also saves more than its transforms cost, that of the kernel among them.
bool suits(const Convolution& shape);
long kernel_floats(const Convolution& shape);
void pack_kernel(ThreadPool& pool, const Convolution& shape, const float* kernel, float* to);
void convolve(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, Kernel kernel,
              Epilogue epilogue, float* y);
void kernel_gradient(ThreadPool& pool, const Convolution& shape, const float* x, Activation activation, const float* dy,
                     float* d_kernel);

}  // namespace resnet::winograd
