// A thread takes a strip of the result and works through it in blocks that fit its cache (Goto and van de Geijn, 2008).
#include "gemm.h"

#include <numeric>
#include <optional>

#include "scratch.h"
#include "sparse.h"

namespace resnet {
namespace {

// The largest block of the left side, and the multiple of rows at which it is cut.
struct Blocking {
  long rows, depth, row_unit;
};
constexpr Blocking kPlain{96, 256, kTileRows}, kTransposed{192, 128, std::lcm(kTileRows, kLineFloats)};
constexpr long kBlockColumns = kLanes == 16 ? 512 : 256;  // processors without AVX-512 have less second-level cache
constexpr long kColumnUnit = kSkipsZeros ? kSparseColumns : kTileColumns;
constexpr long kStripRows = 384;
constexpr long kStripsPerThread = 4;
// An odd number of cache lines apart, rows do not evict each other.
constexpr int kRowStep = kPlain.depth + kLineFloats, kTransposedStep = kTransposed.rows + kLineFloats;

const Blocking& blocking_of(const Gemm& gemm) { return gemm.is_transposed ? kTransposed : kPlain; }

struct Block {
  const Gemm* gemm;
  Range rows, depth, columns;
  long band;  // the number of its strip, from the top

  Range left_rows() const { return gemm->is_transposed ? depth : rows; }
  Range left_columns() const { return gemm->is_transposed ? rows : depth; }
  const float* packed_panel(long column) const {
    return gemm->right.data + column / kTileColumns * gemm->right.panel_step + depth.begin * kTileColumns;
  }
  long left_step() const { return gemm->is_transposed ? kTransposedStep : kRowStep; }  // once packed
  long panel_step() const { return gemm->right.panel_step ? gemm->right.panel_step : resnet::panel_step(depth.size()); }
  bool shares_right_with(const Block& other) const {
    return gemm == other.gemm && depth == other.depth && columns == other.columns;
  }
};

// Calls visit(row, column, source, channel, count) for each run of floats in a part of the matrix.
// Row and column count from that part's corner. A null source stands for zeros, of which a later run may
// replace the part that is inside the image.
template <class Visit>
void for_each_run(const Matrix& matrix, Range rows, Range columns, Visit visit) {
  if (!matrix.windows) {
    for (long row = rows.begin; row < rows.end; ++row) {
      visit(row - rows.begin, 0, matrix.data + row * matrix.channels + columns.begin, columns.begin, columns.size());
    }
    return;
  }
  const long tap_floats = matrix.windows->tap_pixels * matrix.channels;
  const long line_floats = matrix.windows->source.width * matrix.channels;
  for (long column = columns.begin, count; column < columns.end; column += count) {
    const long channel = column % tap_floats, to = column - columns.begin;
    count = std::min(tap_floats - channel, columns.end - column);
    matrix.windows->walk(rows.begin, rows.end, column / tap_floats, [&](long row, long line, long x) {
      const long start = x * matrix.channels + channel;
      const long before = std::max(-start, 0L), inside = std::min(count, line_floats - start) - before;
      if (line == kOutside || inside < count) visit(row - rows.begin, to, nullptr, channel, count);
      if (line == kOutside || inside <= 0) return;
      visit(row - rows.begin, to + before, matrix.data + line * matrix.channels + start + before, channel, inside);
    });
  }
}

__attribute__((always_inline)) inline void copy_run(float* to, const float* from, long count, Activation activation,
                                                    long channel) {
  if (!from) return void(std::fill_n(to, count, 0.f));
  if (count < kLanes) {
    for (long at = 0; at < count; ++at) to[at] = activation.of(from[at], channel + at);
    return;
  }
  const long last = count - kLanes;  // may overlap the vector before it
  for (long at = 0; at < last; at += kLanes) store(to + at, activation.of(load(from + at), channel + at));
  store(to + last, activation.of(load(from + last), channel + last));
}

class Worker {
 public:
  void add_strip(const Block& strip) {
    const Blocking& blocking = blocking_of(*strip.gemm);
    // With no depth, one empty block still writes the zeros.
    const long layers = std::max(1L, divide_up(strip.depth.size(), blocking.depth));
    const long down = divide_up(strip.rows.size(), blocking.rows);
    for (long z = 0; z < layers; ++z) {
      for (long y = 0; y < down; ++y) {
        add({strip.gemm, strip.rows.part(y, down, blocking.row_unit), strip.depth.part(z, layers, kLineFloats),
             strip.columns, strip.band});
      }
    }
  }

  void finish() {
    if (waiting_) compute(*waiting_, nullptr);
  }

 private:
  // Works one block behind, so that it knows what to fetch meanwhile.
  void add(const Block& next) {
    if (waiting_) compute(*waiting_, &next);
    waiting_ = next;
  }

  void compute(const Block& block, const Block* next) {
    pack_left(block);
    if (!has_right_ && !block.gemm->right.panel_step) pack_right(block);
    has_right_ = next && next->shares_right_with(block);
    ChannelSums* sums = block.depth.end == block.gemm->depth.end ? block.gemm->sums : nullptr;
    const auto fetch = [&](long, long, const float* source, long, long count) {
      if (source) lookahead_.add(source, count);
    };
    lookahead_.clear();
    if (sums && sums->companion) for_each_run({sums->companion, sums->channels}, block.rows, block.columns, fetch);
    if (next) {
      for_each_run(next->gemm->left, next->left_rows(), next->left_columns(), fetch);
      if (!has_right_ && next->gemm->right.panel_step) {
        for (long column = next->columns.begin; column < next->columns.end; column += kTileColumns) {
          lookahead_.add(next->packed_panel(column), next->depth.size() * kTileColumns);
        }
      } else if (!has_right_) {
        for_each_run(next->gemm->right, next->depth, next->columns, fetch);
      }
    }
    if (is_sparse(block)) {
      multiply_sparse(block);
    } else if (block.gemm->is_transposed) {
      multiply_tiles<1, kTransposedStep>(block);
    } else {
      multiply_tiles<kRowStep, 1>(block);
    }
    if (sums) sums->add(block.band, block.rows, block.columns);
  }

  void pack_left(const Block& block) {
    const Matrix& left = block.gemm->left;
    const long step = block.left_step();
    for_each_run(left, block.left_rows(), block.left_columns(),
                 [&](long row, long column, const float* source, long channel, long count) {
                   copy_run(left_ + row * step + column, source, count, left.activation, channel);
                 });
  }

  void pack_right(const Block& block) {
    const Matrix& right = block.gemm->right;
    for (long row = 0, step = block.panel_step(); row < block.depth.size(); ++row) {
      const float* source = right.data + (block.depth.begin + row) * right.channels + block.columns.begin;
      float* to = right_ + row * kTileColumns;
      long count = block.columns.size();
      for (; count >= kTileColumns; count -= kTileColumns, source += kTileColumns, to += step) {
        for (int at = 0; at < kTileColumns; at += kLanes) store(to + at, load(source + at));
      }
      if (count) std::fill(std::copy_n(source, count, to), to + kTileColumns, 0.f);
    }
  }

  bool is_sparse(const Block& block) const {
    const Gemm& gemm = *block.gemm;
    const long depth = block.depth.size(), columns = block.columns.size(), along = block.left_columns().size();
    return kSkipsZeros && depth && depth % 8 == 0 && along % 8 == 0 && columns % kSparseColumns == 0 &&
           !is_gelu(gemm.epilogue.function) &&
           sampled_density(left_, block.left_step(), block.left_rows().size(), along) <
               break_even_density(columns, gemm.is_transposed);
  }

  // The whole block as one tile, at its first column.
  Tile tile_of(const Block& block) {
    const Gemm& gemm = *block.gemm;
    const float* addend = block.depth.begin == gemm.depth.begin ? gemm.epilogue.addend : gemm.result;
    const Epilogue last = block.depth.end == gemm.depth.end ? gemm.epilogue : Epilogue{};
    for (long row = 0; row < block.rows.size(); ++row) {
      const long number = block.rows.begin + row;
      const long start = (gemm.places ? gemm.places->pixel(number, 0) : number) * gemm.right.channels;
      results_[row] = gemm.result + start;
      if (addend) addends_[row] = addend + start;
    }
    const float* right = gemm.right.panel_step ? block.packed_panel(block.columns.begin) : right_;
    return {left_,
            right,
            block.depth.size(),
            results_,
            addend ? addends_ : nullptr,
            block.columns.begin,
            block.columns.size(),
            last.bias,
            last.function};
  }

  template <int RowStep, int DepthStep>
  void multiply_tiles(const Block& block) {
    const Tile whole = tile_of(block);
    const long step = block.panel_step();
    for (long first = 0; first < block.rows.size(); first += kTileRows) {
      Tile tile = whole;
      tile.left += first * RowStep, tile.results += first;
      if (tile.addends) tile.addends += first;
      for (; tile.column < block.columns.end; tile.column += kTileColumns, tile.right += step) {
        tile.columns = std::min<long>(kTileColumns, block.columns.end - tile.column);
        multiply_rows<RowStep, DepthStep>(block.rows.size() - first, tile, lookahead_);
      }
    }
  }

  void multiply_sparse(const Block& block) {
    sparse_.gather(left_, block.left_step(), block.gemm->is_transposed, block.rows.size(), block.depth.size());
    const long step = block.panel_step();
    for (Tile tile = tile_of(block); tile.column < block.columns.end; tile.column += kSparseColumns) {
      sparse_.multiply(tile, step, lookahead_);
      tile.right += kSparseColumns / kTileColumns * step;
    }
  }

  alignas(64) float left_[std::max(kPlain.rows * kRowStep, kTransposed.depth* kTransposedStep)];
  alignas(64) float right_[packed_floats(std::max(kPlain.depth, kTransposed.depth), kBlockColumns)];
  SparseBlock<kTransposed.rows, kPlain.depth> sparse_;
  float* results_[kTransposed.rows];
  const float* addends_[kTransposed.rows];
  bool has_right_ = false;
  Lookahead lookahead_;
  std::optional<Block> waiting_;
};

// Too large for a stack. Null if there is no room.
void* worker_memory() {
  thread_local Scratch scratch;
  return scratch.try_floats(divide_up(sizeof(Worker), sizeof(float)));
}

std::vector<Block> cut_into_strips(const ThreadPool& pool, const std::vector<Gemm>& gemms) {
  std::vector<Block> strips;
  for (const Gemm& gemm : gemms) {
    const Range rows{0, gemm.rows}, columns{0, gemm.right.channels};
    const long across = divide_up(columns.size(), kBlockColumns);
    const long wanted = divide_up(pool.size() * kStripsPerThread, across * gemms.size());
    const long unit = blocking_of(gemm).row_unit, most = rows.size() / std::max(unit, 4L * kTileRows);
    long down = std::max(divide_up(rows.size(), kStripRows), std::min(wanted, rows.size() / (kStripRows / 2)));
    while (across * down * gemms.size() % pool.size() && down < most) ++down;
    if (gemm.sums) gemm.sums->begin(down);
    for (long y = 0; y < down; ++y) {
      for (long x = 0; x < across; ++x) {
        strips.push_back({&gemm, rows.part(y, down, unit), gemm.depth, columns.part(x, across, kColumnUnit), y});
      }
    }
  }
  return strips;
}

}  // namespace

void multiply(ThreadPool& pool, const std::vector<Gemm>& gemms) {
  const std::vector<Block> strips = cut_into_strips(pool, gemms);
  std::atomic<size_t> next{0};
  if (!worker_memory()) throw std::bad_alloc();
  pool.run(strips.size(), [&] {
    if (!worker_memory()) return;  // the calling thread has some
    Worker& worker = *new (worker_memory()) Worker;
    for (size_t index; (index = next++) < strips.size();) worker.add_strip(strips[index]);
    worker.finish();
  });
}

void multiply_alone(const Gemm& gemm) {
  if (!worker_memory()) throw std::bad_alloc();
  Worker& worker = *new (worker_memory()) Worker;
  const Range columns{0, gemm.right.channels};
  for (long x = 0, across = divide_up(columns.size(), kBlockColumns); x < across; ++x) {
    worker.add_strip({&gemm, {0, gemm.rows}, gemm.depth, columns.part(x, across, kColumnUnit), 0});
  }
  worker.finish();
}

void pack(const float* from, long row_step, long column_step, long depth, Range columns, float* to) {
  for (long first = columns.begin; first < columns.end; first += kTileColumns) {
    const long count = std::min<long>(kTileColumns, columns.end - first);
    for (long k = 0; k < depth; ++k) {
      const float* source = from + k * row_step + first * column_step;
      float* target = to + packed_place(depth, k, first);
      if (column_step == 1 && count == kTileColumns) {
        prefetch(source + 8 * row_step);
        for (int at = 0; at < kTileColumns; at += kLanes) store(target + at, load(source + at));
      } else {
        for (long at = 0; at < kTileColumns; ++at) target[at] = at < count ? source[at * column_step] : 0;
      }
    }
  }
}

long depth_parts(const ThreadPool& pool, long rows, long columns, long depth) {
  const long strips = divide_up(rows, kStripRows) * divide_up(columns, kBlockColumns);
  return std::clamp(depth / 1024, 1L, divide_up(pool.size() * kStripsPerThread, strips));
}

}  // namespace resnet
