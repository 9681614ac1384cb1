// The widest vector of the processor that this build is for, in the notation that GCC and Clang share.
#pragma once

#include <cstring>
#include <initializer_list>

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

// Of at most `count` floats, for the end of an array.
inline Vector load(const float* from, long count) {
  if (count >= kLanes) return load(from);
  float some[kLanes] = {};
  std::memcpy(some, from, count * sizeof(float));
  return load(some);
}

inline void store(float* to, Vector vector, long count) {
  if (count >= kLanes) return store(to, vector);
  float all[kLanes];
  store(all, vector);
  std::memcpy(to, all, count * sizeof(float));
}

// To the second-level cache. Any address will do.
inline void prefetch(const float* address) { __builtin_prefetch(address, 0, 2); }

// For a pass through memory. The processor's own prefetcher stops at each page.
inline void fetch_ahead(const float* values, long count) {
  constexpr long kAheadFloats = 2048;
  for (long at = 0; at < count; at += kLineFloats) prefetch(values + kAheadFloats + at);
}

}  // namespace resnet
