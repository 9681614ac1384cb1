// What the two sides of a product are rounded to. Tensors, sums and results are always float32.
#pragma once

namespace resnet {

// Int8 is only for a right side that is packed beforehand, and a left side that is not transposed.
enum class Arithmetic { kFloat32, kBfloat16, kInt8 };

extern const char kInstructionSet[];  // that the kernels were compiled for

// Whether this arithmetic runs on AMX, which is so fast that Winograd's method in float32 would only slow it.
bool uses_amx(Arithmetic arithmetic);

}  // namespace resnet
