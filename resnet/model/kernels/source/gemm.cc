// A thread takes a strip of the result and works through it in blocks that fit its cache (Goto and van de Geijn, 2008).
#include "gemm.h"

#include <numeric>
#include <optional>

#include "amx.h"
#include "scratch.h"
#include "sparse.h"

namespace resnet {
namespace {

// The largest block of the left side, and the multiple of rows at which it is cut.
struct Blocking {
  long rows, depth, row_unit;
};
constexpr Blocking kPlain{96, 256, kTileRows}, kTransposed{192, 128, std::lcm(kTileRows, kLineFloats)};
constexpr long kSliceRows = 32;  // of a left side, which are gathered in float32 and then narrowed
constexpr long kBlockColumns = kLanes == 16 ? 512 : 256;  // processors without AVX-512 have less second-level cache
constexpr long kColumnUnit = kSkipsZeros ? kSparseColumns : kTileColumns;
constexpr long kStripRows = 384;
constexpr long kStripsPerThread = 4;
// An odd number of cache lines apart, rows do not evict each other.
constexpr int kRowStep = kPlain.depth + kLineFloats, kTransposedStep = kTransposed.rows + kLineFloats;
constexpr int kSliceStep = 2 * kPlain.depth + kLineFloats;

template <class Visit>
auto with_kind(Arithmetic arithmetic, Visit visit) {
  return arithmetic == Arithmetic::kFloat32    ? visit(Float32{})
         : arithmetic == Arithmetic::kBfloat16 ? visit(Bfloat16{})
                                               : visit(Int8{});
}

// With narrower values, twice the depth fits the cache.
Blocking blocking_of(Arithmetic arithmetic, bool is_transposed) {
  const Blocking& usual = is_transposed ? kTransposed : kPlain;
  const long depth = arithmetic == Arithmetic::kFloat32 ? usual.depth : 2 * usual.depth;
  return {usual.rows, depth, uses_amx(arithmetic) ? amx::kRows : usual.row_unit};
}

// Calls visit(layer, its first row in a packed panel) for each block's part of the depth. Returns the panel's rows.
template <class Visit>
long for_each_layer(Arithmetic arithmetic, bool is_transposed, Range depth, Visit visit) {
  // With no depth, one empty block still writes the zeros.
  const long layers = std::max(1L, divide_up(depth.size(), blocking_of(arithmetic, is_transposed).depth));
  return with_kind(arithmetic, [&](auto kind) {
    long word = 0;
    for (long z = 0; z < layers; ++z) {
      const Range layer = depth.part(z, layers, std::max(kind.kGroup, kLineFloats));
      visit(layer, word);
      word += kind.words(layer.size()) + kind.kScales;
    }
    return word;
  });
}

struct Block {
  const Gemm* gemm;
  Range rows, depth, columns;
  long band;            // the number of its strip, from the top
  long first_word = 0;  // of a right side that is packed already

  Range left_rows() const { return gemm->is_transposed ? depth : rows; }
  Range left_columns() const { return gemm->is_transposed ? rows : depth; }
  const float* packed_panel(long column) const {
    return gemm->right.data + column / kTileColumns * gemm->right.panel_step + first_word * kTileColumns;
  }
  long words() const {
    return with_kind(gemm->arithmetic, [&](auto kind) { return kind.words(depth.size()); });
  }
  long left_step() const { return gemm->is_transposed ? kTransposedStep : kRowStep; }  // once packed
  long panel_step() const { return gemm->right.panel_step ? gemm->right.panel_step : resnet::panel_step(words()); }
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
    const Gemm& gemm = *strip.gemm;
    const Blocking blocking = blocking_of(gemm.arithmetic, gemm.is_transposed);
    const long down = divide_up(strip.rows.size(), blocking.rows);
    for_each_layer(gemm.arithmetic, gemm.is_transposed, strip.depth, [&](Range layer, long word) {
      for (long y = 0; y < down; ++y)
        add({&gemm, strip.rows.part(y, down, blocking.row_unit), layer, strip.columns, strip.band, word});
    });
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
    with_kind(block.gemm->arithmetic, [&](auto kind) {
      pack_left<decltype(kind)>(block);
      if (!has_right_ && !block.gemm->right.panel_step) pack_right<decltype(kind)>(block);
    });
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
          lookahead_.add(next->packed_panel(column), next->words() * kTileColumns);
        }
      } else if (!has_right_) {
        for_each_run(next->gemm->right, next->depth, next->columns, fetch);
      }
    }
    if (is_sparse(block)) {
      multiply_sparse(block);
    } else {
      with_kind(block.gemm->arithmetic, [&](auto kind) { multiply_dense<decltype(kind)>(block); });
    }
    if (sums) sums->add(block.band, block.rows, block.columns);
  }

  static void gather(const Matrix& left, Range rows, Range columns, float* to, long step) {
    for_each_run(left, rows, columns, [&](long row, long column, const float* source, long channel, long count) {
      copy_run(to + row * step + column, source, count, left.activation, channel);
    });
  }

  template <class Kind>
  void pack_left(const Block& block) {
    const Matrix& left = block.gemm->left;
    const Range all = block.left_rows(), columns = block.left_columns();
    if (Kind::kPerWord == 1) return gather(left, all, columns, left_, block.left_step());
    const bool is_plain = !left.windows && !left.activation.mean;
    const long step = is_plain ? left.channels : kSliceStep, count = columns.size();
    for (long done = 0; done < all.size(); done += kSliceRows) {
      const Range rows{all.begin + done, std::min(all.end, all.begin + done + kSliceRows)};
      const float* from = is_plain ? left.data + rows.begin * step + columns.begin : slice_;
      if (!is_plain) gather(left, rows, columns, slice_, step);
      if (!block.gemm->is_transposed) {
        for (long row = 0; row < rows.size(); ++row)
          pack_row<Kind>(from + row * step, count, left_ + (done + row) * kRowStep);
      } else if (!uses_amx(block.gemm->arithmetic)) {
        pack_columns<Kind, kTransposedStep>({from, step, rows.size(), count},
                                            left_ + Kind::words(done) * kTransposedStep);
      } else {  // AMX reads a left side by rows only
        pack_columns<Kind, kTransposedStep>({from, step, rows.size(), count}, turning_);
        transpose(turning_, kTransposedStep, Kind::words(rows.size()), count, left_ + Kind::words(done), kRowStep);
      }
    }
  }

  template <class Kind>
  void pack_right(const Block& block) {
    const Matrix& right = block.gemm->right;
    const float* from = right.data + block.depth.begin * right.channels + block.columns.begin;
    pack_columns<Kind, kTileColumns>({from, right.channels, block.depth.size(), block.columns.size()}, right_,
                                     block.panel_step());
  }

  bool is_sparse(const Block& block) const {
    const Gemm& gemm = *block.gemm;
    const long depth = block.depth.size(), columns = block.columns.size(), along = block.left_columns().size();
    return kSkipsZeros && gemm.arithmetic == Arithmetic::kFloat32 && depth && depth % 8 == 0 && along % 8 == 0 &&
           columns % kSparseColumns == 0 && !is_gelu(gemm.epilogue.function) &&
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
            block.words(),
            results_,
            addend ? addends_ : nullptr,
            block.columns.begin,
            block.columns.size(),
            last.bias,
            last.function};
  }

  template <class Kind>
  void multiply_dense(const Block& block) {
    if constexpr (amx::kIsCompiled && Kind::kPerWord > 1) {
      if (amx::is_usable()) {
        const amx::Registers registers;
        return multiply_tiles<amx::multiply_tile<Kind, kRowStep>, amx::kRows, kRowStep>(block);
      }
    }
    if constexpr (!Kind::kScales) {
      if (block.gemm->is_transposed)
        return multiply_tiles<multiply_rows<Kind, 1, kTransposedStep>, kTileRows, 1>(block);
    }
    multiply_tiles<multiply_rows<Kind, kRowStep, 1>, kTileRows, kRowStep>(block);
  }

  template <auto Multiply, long Rows, int RowStep>
  void multiply_tiles(const Block& block) {
    const Tile whole = tile_of(block);
    const long step = block.panel_step();
    for (long first = 0; first < block.rows.size(); first += Rows) {
      Tile tile = whole;
      tile.left += first * RowStep, tile.results += first;
      if (tile.addends) tile.addends += first;
      for (; tile.column < block.columns.end; tile.column += kTileColumns, tile.right += step) {
        tile.columns = std::min<long>(kTileColumns, block.columns.end - tile.column);
        Multiply(std::min(Rows, block.rows.size() - first), tile, lookahead_);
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

  alignas(64) float left_[kTransposed.rows * kRowStep];
  alignas(64) float slice_[kSliceRows * kSliceStep], turning_[kSliceRows * kTransposedStep];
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
    const long across = divide_up(columns.size(), kBlockColumns * (gemm.arithmetic == Arithmetic::kInt8 ? 2 : 1));
    const long wanted = divide_up(pool.size() * kStripsPerThread, across * gemms.size());
    const long unit = blocking_of(gemm.arithmetic, gemm.is_transposed).row_unit,
               most = rows.size() / std::max(unit, 4L * kTileRows);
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

const char kInstructionSet[] = RESNET_INSTRUCTION_SET;

bool uses_amx(Arithmetic arithmetic) { return arithmetic != Arithmetic::kFloat32 && amx::is_usable(); }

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

long packed_depth(Arithmetic arithmetic, long depth) {
  return for_each_layer(arithmetic, false, {0, depth}, [](Range, long) {});
}

void pack(Arithmetic arithmetic, const float* from, long step, long depth, Range columns, float* to) {
  const long words = packed_depth(arithmetic, depth);
  for_each_layer(arithmetic, false, {0, depth}, [&](Range layer, long word) {
    const Rows source{from + layer.begin * step + columns.begin, step, layer.size(), columns.size()};
    with_kind(arithmetic, [&](auto kind) {
      pack_columns<decltype(kind), kTileColumns>(source, to + packed_place(words, word, columns.begin),
                                                 panel_step(words));
    });
  });
}

long depth_parts(const ThreadPool& pool, long rows, long columns, long depth) {
  const long strips = divide_up(rows, kStripRows) * divide_up(columns, kBlockColumns);
  return std::clamp(depth / 1024, 1L, divide_up(pool.size() * kStripsPerThread, strips));
}

}  // namespace resnet
