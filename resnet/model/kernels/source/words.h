// Each arithmetic packs one, two or four values of the depth into a 32-bit word, which is kept as a float.
// A word's values lie kLanes apart in the depth, so that vectors become words without a shuffle.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>

#include "thread_pool.h"
#include "tile.h"

namespace resnet {

using Integers = int __attribute__((vector_size(sizeof(Vector))));
using Words = unsigned __attribute__((vector_size(sizeof(Vector))));

inline Words spread(const float* word) {
  unsigned bits;
  std::memcpy(&bits, word, sizeof bits);
  return Words{} + bits;
}

template <int PerWord, int Scales = 0>
struct Layout {
  static constexpr int kPerWord = PerWord, kGroup = PerWord * kLanes;
  static constexpr int kScales = Scales;  // floats that follow a block's words
  static constexpr long words(long depth) { return PerWord == 1 ? depth : divide_up(depth, kGroup) * kLanes; }
  static constexpr long first_of(long word) { return word / kLanes * kGroup + word % kLanes; }
  static Vector in_float(Vector sum, const float*, const float*) { return sum; }
};

struct Float32 : Layout<1> {
  template <class Value>
  static Vector word(Value value) {
    return value(0);
  }

  static Vector add_products(Vector sum, const float* left, Vector right) { return sum + *left * right; }
};

// Without the instructions it is emulated, so that a run means the same on every node.
struct Bfloat16 : Layout<2> {
  template <class Value>
  static Vector word(Value value) {
#ifdef __AVX512BF16__
    const __m512i in_turn = __m512i(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000);
    return Vector(_mm512_permutexvar_epi16(in_turn, __m512i(_mm512_cvtne2ps_pbh(value(1), value(0)))));
#else
    const auto to_even = [](Vector x) { return x == x ? Words(x) + 0x7fff + (Words(x) >> 16 & 1) : ~Words{}; };
    return Vector(to_even(value(0)) >> 16 | (to_even(value(1)) & 0xffff0000));
#endif
  }

  static Vector add_products(Vector sum, const float* left, Vector right) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, __m512bh(spread(left)), __m512bh(right));
#else
    sum += Vector(spread(left) & 0xffff0000) * Vector(Words(right) & 0xffff0000);
    return sum + Vector(spread(left) << 16) * Vector(Words(right) << 16);
#endif
  }
};

// In each block, a row of the left side is least + step * (0 to 255), and a column of the right side is
// step * (-kLargest to kLargest). A row is followed by its step and its least, and a column by its step and its sum.
struct Int8 : Layout<4, 2> {
#ifdef __AVX512VNNI__
  static constexpr float kLargest = 127;
#else
  static constexpr float kLargest = 63;  // two products must fit 16 bits
#endif
  static constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits

  template <class Value>
  static Vector word(Value value) {
    const auto byte = [&](int at) { return (Words(value(at) + kRounder) & 0xff) << 8 * at; };
    return Vector(byte(0) | byte(1) | byte(2) | byte(3));
  }

  static Vector add_products(Vector sum, const float* left, Vector right) {
#ifdef __AVX512VNNI__
    sum = Vector(_mm512_dpbusd_epi32(__m512i(sum), __m512i(spread(left)), __m512i(right)));
    asm("" : "+v"(sum));  // or GCC keeps each sum in two types, and runs out of registers
    return sum;
#else
    // Given intrinsics, GCC starts all of a tile's products at once, and runs out of registers.
    static constexpr Words kOnes = Words{} + 0x10001;
    Vector pairs;
    asm volatile("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(pairs)
                 : "v"(spread(left)), "v"(right), "m"(kOnes));
    return sum;
#endif
  }

  // `left` and `right` point at the floats that follow the words.
  static Vector in_float(Vector sum, const float* left, const float* right) {
    return __builtin_convertvector(Integers(sum), Vector) * load(right) * left[0] +
           load(right + kTileColumns) * left[1];
  }
};

// A NaN among the values makes their `poison` one, and otherwise it is 0.
struct Extent {
  Vector least = Vector{} + INFINITY, most = -least, poison = {};

  void add(Vector x) { least = x < least ? x : least, most = x > most ? x : most, poison += x * 0; }
};

// One row of a left side.
template <class Kind>
void pack_row(const float* from, long depth, float* to) {
  const auto read = [&](long k) { return k < depth ? load(from + k, depth - k) : Vector{}; };
  const long words = Kind::words(depth);
  float least = 0, inverse = 1;
  if constexpr (Kind::kScales) {
    Extent lanes;
    for (long k = 0; k < depth; k += kLanes) lanes.add(read(k));
    float most = -(least = INFINITY), poison = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      least = std::min(least, lanes.least[lane]), most = std::max(most, lanes.most[lane]), poison += lanes.poison[lane];
    }
    inverse = most > least ? 255 / (most - least) : 0;
    to[words] = (most - least) / 255 + poison, to[words + 1] = least;
  }
  for (long word = 0; word < words; word += kLanes) {
    store(to + word, Kind::word([&](int at) { return (read(word * Kind::kPerWord + at * kLanes) - least) * inverse; }));
  }
}

struct Rows {
  const float* from;
  long step, depth, columns;

  Vector read(long k, long first) const {
    return k < depth && first < columns ? load(from + k * step + first, columns - first) : Vector{};
  }
};

// Fills panels of `Width` columns, which are `panel_step` apart. Without that step, there is one, and its rest is left.
template <class Kind, int Width>
void pack_columns(const Rows source, float* to, long panel_step = 0) {
  const long words = Kind::words(source.depth), columns = round_up(source.columns, panel_step ? Width : kLanes);
  const auto place = [&](long word, long first) {
    return to + first / Width * panel_step + word * Width + first % Width;
  };
  if constexpr (Kind::kScales) {
    for (long first = 0; first < columns; first += kLanes) {
      Extent extent;
      for (long k = 0; k < source.depth; ++k) extent.add(source.read(k, first));
      const Vector step = (extent.most > -extent.least ? extent.most : -extent.least) / Kind::kLargest + extent.poison;
      Vector sum = {};
      for (long word = 0; word < words; ++word) {
        store(place(word, first), Kind::word([&](int at) {
                const Vector steps =
                    step > 0 ? source.read(Kind::first_of(word) + at * kLanes, first) / step : Vector{};
                return sum += steps + Kind::kRounder - Kind::kRounder, steps;
              }));
      }
      store(place(words, first), step), store(place(words + 1, first), sum * step);
    }
    return;
  }
  for (long word = 0; word < words; ++word) {
    for (long first = 0; first < columns; first += kLanes) {
      store(place(word, first),
            Kind::word([&](int at) { return source.read(Kind::first_of(word) + at * kLanes, first); }));
    }
  }
}

}  // namespace resnet
