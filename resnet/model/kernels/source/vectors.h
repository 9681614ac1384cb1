// The widest vector of the processor that this build is for, in the notation that GCC and Clang share.
#pragma once

#include <cstring>

namespace resnet {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
constexpr int kLineFloats = 16;  // in a cache line

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

// To the second-level cache. Any address will do.
inline void prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace resnet
