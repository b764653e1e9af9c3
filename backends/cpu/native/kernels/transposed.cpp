// Products with a matrix itself, and not with its transpose, as a gradient needs.
//
// The sum runs down a packed matrix's lanes, and across its scales. So some rows at a time are
// turned, once for all the tokens. Floats become the bands of a dense product. A block format is
// rounded to int8 in blocks that run the other way, and then takes the integer path of any product.
#include <vector>

#include "choices.h"
#include "dense.h"
#include "int_product.h"
#include "product.h"

namespace ferrule {
namespace {

// A float, so that no weight is out of range, and then bytes.
struct Turned : Block<BlockSize{32, 36, 32, 0, 0}, 8, 128> {
  INLINE Ints codes(unsigned, unsigned step) const { return word(4 + 4 * step); }
  INLINE Floats scale(unsigned, unsigned) const { return Floats(word(0)); }

  // A lane is a column.
  INLINE void set(const Floats (&rows)[kSlab]) {
    Ints peaks{};
    for (Floats row : rows) peaks = kLarger(peaks, Ints(row) & 0x7FFFFFFF);
    Floats inverse = Floats(peaks) > 1e-36f ? 127.f / Floats(peaks) : Floats{};
    set_word(0, Ints(Floats(peaks) * (1.f / 127)));
    for (int step = 0; step < kSteps; ++step) {
      Ints four{};
      UNROLL for (int i = 0; i < 4; ++i) {
        four |= (round_to_ints(rows[4 * step + i] * inverse) + 128) << 8 * i;
      }
      set_word(4 + 4 * step, four);
    }
  }
};

// Decodes up to 32 columns of a panel. `square[v][row]` has kLanes of them.
TILE void turn(const Format& format, Strips panel, int64_t first, int count,
               Floats (&square)[kPanelVectors][kPanelRows]) {
  for (int strip = 0; strip < kPanelVectors; ++strip) {
    Floats columns[kSlab];
    format.slab(panel[strip], first, count, columns);
    for (int v = 0; v < kPanelVectors; ++v) {
      Floats some[kLanes];
      repeat<kLanes>([&](auto i) { some[i] = columns[v * kLanes + i]; });
      transpose(some);
      repeat<kLanes>([&](auto i) { square[v][strip * kLanes + i] = some[i]; });
    }
  }
}

class Transposed {
 public:
  Transposed(Workers& workers, const Operand& w, Strided x, Dense y, int64_t tokens)
      : workers_(workers), w_(w), format_(format_of(w.type)), x_(x), y_(y), tokens_(tokens) {
    int64_t bytes = round_up(w.width(), kPanelRows) * (format_.block_values > 1 ? 1 : 4);
    length_ = std::min(round_up(divide_up(kTurnedBytes, bytes), 256), round_up(w.rows(), kSlab));
    carve({workers.scratch(carve({}))});
  }

  void run() const {
    for (int64_t first = 0; first < w_.rows(); first += length_) {
      int64_t count = std::min(length_, w_.rows() - first);
      format_.block_values > 1 ? by_integers(first, count) : by_floats(first, count);
    }
  }

 private:
  static constexpr int64_t kTurnedBytes = 4 << 20, kBlockTokens = Product::kBlockTokens;

  struct Own {
    uint8_t *unpacked, *packed;
    float *sums, *row;
  };

  int64_t carve(Carver carver) {
    int64_t columns = round_up(w_.width(), kPanelRows);
    bool blocks = format_.block_values > 1;
    turned_ = carver.take<uint8_t>(columns * length_ * (blocks ? Turned::kBytes : 128) / kSlab);
    rounded_ = carver.take<uint8_t>(blocks ? tokens_ * rounded_token_bytes(length_) : 0);
    own_.resize(workers_.count());
    for (Own& own : own_) {
      own = {carver.take<uint8_t>(kUnpackedBytes),
             carver.take<uint8_t>(w_.packed ? 0 : kPanelRows * format_.bytes(w_.width())),
             carver.take(kBlockTokens * kPanelRows), carver.take(length_)};
    }
    return carver.bytes;
  }

  // Calls put(row, column, square) for each 32 of the rows from `first` on, and each 32 columns.
  template <class Put>
  void each_square(int64_t first, int64_t count, const Put& put) const {
    parallel(workers_, divide_up(count, kPanelRows), [&](int64_t index, int worker) {
      Strips panel = format_.panel(w_, first / kPanelRows + index);
      if (!w_.packed) {
        panel = {own_[worker].packed, kLanes * format_.bytes(w_.width())};
        pack_panel(w_, first / kPanelRows + index, panel);
      }
      for (int64_t column = 0; column < w_.width(); column += kSlab) {
        Floats square[kPanelVectors][kPanelRows];
        turn(format_, panel, column, std::min<int64_t>(kSlab, w_.width() - column), square);
        put(index * kPanelRows, column, square);
      }
    });
  }

  void by_floats(int64_t first, int64_t count) const {
    Banded bands{reinterpret_cast<float*>(turned_), length_};
    if (w_.type == Type::kF32 && !w_.packed) {
      bands.fill({w_.floats() + first * w_.width(), w_.width(), 1}, count, w_.width());
    } else {
      each_square(first, count, [&](int64_t row, int64_t column, const auto& square) {
        for (int v = 0; v < kPanelVectors; ++v)
          for (int i = 0; i < kPanelRows; ++i)
            store(bands.at(row + i, column + v * kLanes), square[v][i]);
      });
    }
    constexpr int64_t kTokens = 48, kColumns = 256;
    int64_t across = divide_up(w_.width(), kColumns);
    parallel(workers_, across * divide_up(tokens_, kTokens), [&](int64_t task, int) {
      int64_t token = task / across * kTokens, column = task % across * kColumns;
      multiply_dense(x_.at(token, first), bands.from(0, column), y_.from(token, column),
                     std::min(kTokens, tokens_ - token), std::min(kColumns, w_.width() - column),
                     count, first > 0);
    });
  }

  void by_integers(int64_t first, int64_t count) const {
    Activations x{rounded_, tokens_, round_up(count, kSlab)};
    int64_t panels = w_.width() / kPanelRows,
            strip = x.columns / kSlab * Strip<Turned>::kBlockBytes;
    auto panel = [&](int64_t index) {
      return Strips{turned_ + index * kPanelVectors * strip, strip};
    };
    parallel_rows(workers_, tokens_, count, [&](int64_t token, int worker) {
      const float* row = x_.at(token, first).data;
      if (float* padded = own_[worker].row; count < x.columns) {
        std::fill(std::copy_n(row, count, padded), padded + x.columns, 0.f);
        row = padded;
      }
      IntProduct<Turned>::prepare(row, token, x);
    });
    each_square(first, count, [&](int64_t row, int64_t column, const auto& square) {
      Strips into = panel(column / kPanelRows).after(row / kSlab * Strip<Turned>::kBlockBytes);
      for (int v = 0; v < kPanelVectors; ++v) Turned{{into[v]}}.set(square[v]);
    });
    parallel(workers_, panels * divide_up(tokens_, kBlockTokens), [&](int64_t task, int worker) {
      int64_t token = task / panels * kBlockTokens, column = task % panels * kPanelRows;
      int64_t tokens = std::min(kBlockTokens, tokens_ - token);
      float* sums = own_[worker].sums;
      std::fill_n(sums, tokens * kPanelRows, 0.f);
      IntProduct<Turned>::multiply(panel(task % panels), x, token, tokens, sums,
                                   own_[worker].unpacked);
      for (int64_t t = 0; t < tokens; ++t) {
        for (int at = 0; at < kPanelRows; at += kLanes, sums += kLanes) {
          float* to = y_.at(token + t, column + at);
          store(to, first ? load<Floats>(to) + load<Floats>(sums) : load<Floats>(sums));
        }
      }
    });
  }

  Workers& workers_;
  const Operand w_;
  const Format& format_;
  const Strided x_;
  const Dense y_;
  const int64_t tokens_;
  int64_t length_;  // The rows that are turned at once.
  uint8_t *turned_, *rounded_;
  std::vector<Own> own_;
};

}  // namespace

KERNEL(matmul_transposed) {
  const Operand &x = call.in[0], &y = call.out[0];
  Transposed(call.workers, call.in[1], {x.floats(), x.width(), 1}, {y.floats(), y.width()},
             x.rows())
      .run();
}

KERNEL(expert_transposed) {
  const Operand &x = call.in[0], &ids = call.in[1], &w = call.in[2], &y = call.out[0];
  Choices choices(ids, w.shape[0]);
  int64_t share = ids.size() / x.rows(), most = std::min(Product::kBlockTokens, ids.size());
  std::vector<float> given(most * x.width()), found(most * y.width());
  for (const Choices::Block& block : choices.blocks) {
    std::span own(choices.sorted.data() + block.first, block.count);
    for (size_t i = 0; i < own.size(); ++i)
      std::copy_n(x.floats() + own[i] / share * x.width(), x.width(), &given[i * x.width()]);
    Transposed(call.workers, matrix_at(w, block.expert), {given.data(), x.width(), 1},
               {found.data(), y.width()}, block.count)
        .run();
    for (size_t i = 0; i < own.size(); ++i)
      std::copy_n(&found[i * y.width()], y.width(), y.floats() + own[i] * y.width());
  }
}

// A task takes some columns of the wider operand, against all of the other.
KERNEL(outer_sum) {
  constexpr int64_t kColumns = 64, kTokens = 128;
  bool swapped = call.in[0].width() > call.in[1].width();
  const Operand &narrow = call.in[swapped], &wide = call.in[!swapped];
  int64_t tokens = wide.rows(), rows = narrow.width(), width = wide.width();
  int64_t floats = (kTokens + rows) * kColumns;
  auto* scratch = reinterpret_cast<float*>(call.workers.scratch(4 * floats * call.workers.count()));
  parallel(call.workers, divide_up(width, kColumns), [&](int64_t task, int worker) {
    int64_t column = task * kColumns, columns = std::min(kColumns, width - column);
    Banded bands{scratch + worker * floats, kTokens};
    Dense sums{bands.data + kTokens * kColumns, kColumns};
    for (int64_t t = 0; t == 0 || t < tokens; t += kTokens) {
      int64_t count = std::min(kTokens, tokens - t);
      bands.fill({wide.floats() + t * width + column, width, 1}, count, columns);
      multiply_dense({narrow.floats() + t * rows, 1, rows}, bands, sums, rows, columns, count, t);
    }
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = column; j < column + columns; ++j)
        call.out[0].floats()[swapped ? j * rows + i : i * width + j] = *sums.at(i, j - column);
  });
}

}  // namespace ferrule
