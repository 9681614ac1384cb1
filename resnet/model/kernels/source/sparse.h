// A product that skips the zeros of its left side. After a ReLU those are half of it, or more.
// Terms are added in the order of tile.h, so the sums are the same, and each block may take either way.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "tile.h"
#include "transpose.h"

namespace resnet {

// It reads memory for each multiplication. Whether that keeps AVX-512 fed has not been measured.
constexpr bool kSkipsZeros = kLanes == 8;
constexpr int kSparseVectors = 8, kSparseColumns = kSparseVectors * kLanes;
constexpr int kSliceDepth = 64;  // so that a slice of the right side stays in the first-level cache

// For each set of 8 bits, the places of its ones, a byte each.
constexpr auto kPlacesOfOnes = [] {
  std::array<uint64_t, 256> places{};
  for (int bits = 0; bits < 256; ++bits) {
    for (int place = 7; place >= 0; --place) {
      if (bits >> place & 1) places[bits] = places[bits] << 8 | place;
    }
  }
  return places;
}();

inline int nonzero_bits(__m256 values) {
  return _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_NEQ_UQ));  // a NaN counts
}

// The share of nonzeros in a few rows of a matrix, whose columns are a multiple of 8.
inline float sampled_density(const float* matrix, long step, long rows, long columns) {
  long seen = 0, nonzeros = 0;
  for (long row = rows / 8; row < rows; row += rows / 4 + 1, seen += columns) {
    for (long at = 0; at < columns; at += 8)
      nonzeros += __builtin_popcount(nonzero_bits(_mm256_loadu_ps(matrix + row * step + at)));
  }
  return float(nonzeros) / seen;
}

// Below this it is the faster way, on Zen 3. More columns share the cost of finding the nonzeros.
constexpr float break_even_density(long columns, bool is_transposed) {
  return (is_transposed ? .54f : .6f) - 10.f / columns;
}

// A block's nonzeros: a list for each row, in one slice of the depth after another.
template <int MostRows, int MostDepth>
class SparseBlock {
 public:
  // Element (row, k) is at left[row * step + k], or the other way round. What runs along memory is a multiple of 8,
  // and so is the depth.
  void gather(const float* left, long step, bool is_transposed, long rows, long depth) {
    rows_ = rows, slices_ = (depth + kSliceDepth - 1) / kSliceDepth;
    long count = 0;
    int* end = ends_;
    alignas(64) float turned[8][kSliceDepth];
    for (long first = 0; first < depth; first += kSliceDepth) {
      const long size = std::min<long>(depth - first, kSliceDepth);
      for (long row = 0; row < rows; ++row) {
        for (long k = 0; is_transposed && row % 8 == 0 && k < size; k += 8)
          transpose_8x8(left + (first + k) * step + row, step, turned[0] + k, kSliceDepth);
        *end++ = count = append(is_transposed ? turned[row % 8] : left + row * step + first, first, size, count);
      }
    }
  }

  // With kSparseColumns of the right side, in panels `step` apart. The tile has pointers for every row.
  void multiply(const Tile& tile, long step, Lookahead& lookahead) {
    const int* end = ends_;
    const long column = tile.column;
    const float* const right = tile.right;
    long at = 0;
    for (long slice = 0; slice < slices_; ++slice) {
      const bool is_last = slice == slices_ - 1;
      for (long row = 0; row < rows_; ++row) {
        Vector sums[kSparseVectors] = {};
        const auto each = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 16
          for (int part = 0; part < kSparseVectors; ++part) visit(sums[part], part * kLanes);
        };
        if (slice) each([&](Vector& sum, int place) { sum = load(partial_[row] + place); });
        if (const long ahead = row + kRowsAhead; is_last && ahead < rows_) {
          for (int line = 0; line < kSparseColumns; line += kLineFloats) {
            prefetch(tile.results[ahead] + column + line);
            if (tile.addends) prefetch(tile.addends[ahead] + column + line);
          }
        }
        lookahead.fetch_some(), lookahead.fetch_some();
        for (const long last = *end++; at < last; ++at) {
          const float value = values_[at], *weights = right + long{depths_[at]} * kTileColumns;
          each([&](Vector& sum, int place) {
            sum += value * load(weights + place / kTileColumns * step + place % kTileColumns);
          });
        }
        float* to = partial_[row];
        if (is_last) {
          if (const float* bias = tile.bias) each([&](Vector& sum, int place) { sum += load(bias + column + place); });
          if (tile.addends) each([&](Vector& sum, int place) { sum += load(tile.addends[row] + column + place); });
          if (tile.function == Function::kRelu) each([](Vector& sum, int) { sum = rectified(sum); });
          to = tile.results[row] + column;
        }
        each([&](Vector& sum, int place) { store(to + place, sum); });
      }
    }
  }

 private:
  long append(const float* from, long first, long size, long count) {
    constexpr uint64_t kEachByte = 0x0101010101010101;
    uint64_t base = first * kEachByte;
    for (const float* end = from + size; from < end; from += 8, base += 8 * kEachByte) {
      const __m256 values = _mm256_loadu_ps(from);
      const unsigned bits = nonzero_bits(values);
      const __m256i places =
          _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(&kPlacesOfOnes[bits])));
      const uint64_t depths = base + kPlacesOfOnes[bits];
      _mm256_storeu_ps(values_ + count, _mm256_permutevar8x32_ps(values, places));
      std::memcpy(depths_ + count, &depths, sizeof depths);
      count += __builtin_popcount(bits);
    }
    return count;
  }

  static_assert(MostDepth <= 256);  // a byte
  static constexpr long kRowsAhead = 4;
  alignas(64) float partial_[MostRows][kSparseColumns];
  float values_[MostRows * MostDepth + 8];
  uint8_t depths_[MostRows * MostDepth + 8];
  int ends_[MostRows * ((MostDepth + kSliceDepth - 1) / kSliceDepth)];
  long rows_, slices_;
};

}  // namespace resnet
