// Exchange the rows and columns of a matrix.
#pragma once

#include <immintrin.h>

namespace resnet {

inline void transpose_8x8(const float* from, long from_step, float* to, long to_step) {
  for (int half = 0; half < 8; half += 4) {
    __m256 rows[4];
    for (int at = 0; at < 4; ++at) {
      const float* upper = from + at * from_step + half;
      rows[at] =
          _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(upper)), _mm_loadu_ps(upper + 4 * from_step), 1);
    }
    const __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]), high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]), high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(to + (half + 0) * to_step, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_storeu_ps(to + (half + 1) * to_step, _mm256_shuffle_ps(low01, low23, 0xee));
    _mm256_storeu_ps(to + (half + 2) * to_step, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_storeu_ps(to + (half + 3) * to_step, _mm256_shuffle_ps(high01, high23, 0xee));
  }
}

inline void transpose(const float* from, long from_step, long rows, long columns, float* to, long to_step) {
  const long whole_rows = rows / 8 * 8, whole_columns = columns / 8 * 8;
  for (long column = 0; column < whole_columns; column += 8) {
    for (long row = 0; row < whole_rows; row += 8)
      transpose_8x8(from + row * from_step + column, from_step, to + column * to_step + row, to_step);
  }
  for (long row = whole_columns < columns ? 0 : whole_rows; row < rows; ++row) {
    for (long column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      to[column * to_step + row] = from[row * from_step + column];
  }
}

}  // namespace resnet
