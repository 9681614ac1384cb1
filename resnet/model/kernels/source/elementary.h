// exp and GELU of a whole vector, to about a float's rounding. A NaN stays one.
#pragma once

#include "vectors.h"

namespace resnet {

// For x <= 0. With x = n ln 2 + r, it is 2^n times Taylor's series of e^r.
inline Vector exp_of_negative(Vector x) {
  using Bits = unsigned __attribute__((vector_size(sizeof(Vector))));
  constexpr float kLeast = -87;            // below it, 2^n is no normal float
  constexpr float kRounder = 3 << 22;      // adding it leaves the nearest integer in the low bits
  constexpr float kLn2Head = 355.f / 512;  // few bits, so its product with n is exact
  constexpr float kLn2Rest = 0.6931471805599453 - kLn2Head;
  const Vector shifted = x * 1.4426950408889634f + kRounder, n = shifted - kRounder;
  const Vector r = x - n * kLn2Head - n * kLn2Rest;
  Vector series = r * (1.f / 720) + 1.f / 120;
  for (const float term : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
  return x < kLeast ? Vector{} : series * Vector((Bits(shifted) + 127) << 23);
}

struct Normal {
  Vector below, density;
};

// The standard normal distribution at x, by formula 26.2.17 of Abramowitz and Stegun. Its error is below 1e-7.
inline Normal normal_at(Vector x) {
  const Vector density = exp_of_negative(x * x * -0.5f) * 0.3989422804f;
  const Vector t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
  Vector series = t * 1.330274429f;
  for (const float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) series = (series + term) * t;
  const Vector tail = series * density;
  return {x < 0 ? tail : 1 - tail, density};
}

inline Vector gelu(Vector x) { return x * normal_at(x).below; }

// GELU's approximation x (1 + tanh u) / 2, which is x / (1 + e^-2u).
inline Vector gelu_tanh(Vector x) {
  const Vector twice_u = x * (1.5957691216f + 0.0713548163f * x * x);
  const Vector small = exp_of_negative(x < 0 ? twice_u : -twice_u);
  return (x < 0 ? x * small : x) / (1 + small);
}

inline Vector gelu_slope(Vector x) {
  const Normal normal = normal_at(x);
  return normal.below + x * normal.density;
}

}  // namespace resnet
