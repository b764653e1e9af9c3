// All that the kernels know about a weight type, as one table of functions.
#pragma once

#include "../abi.h"
#include "simd.h"

namespace ferrule {

// A matrix is repacked, losslessly and at the same size, into strips of kLanes interleaved rows.
// Each lane of a vector then owns one output, so a product needs no horizontal sums, and each
// output is summed in column order whatever the batch, the tile or the thread.
//
// A task takes a panel of 32 rows. All the panels' first strips are stored together, then their
// second strips, and so on. A thread that works through panels therefore reads several long runs
// of memory at once, and the hardware prefetches several runs faster than one.
constexpr int kPanelRows = 32;
constexpr int kPanelVectors = kPanelRows / kLanes;

struct Strips {
  uint8_t* first;
  int64_t stride;

  uint8_t* operator[](int v) const { return first + v * stride; }
  Strips after(int64_t bytes) const { return {first + bytes, stride}; }
};

// Room for one chunk of a panel, unpacked. It is meant to stay in the L1 cache.
constexpr int kUnpackedBytes = 20 * 1024;

// The tokens of a product, rounded and laid out for one weight type: [chunk of columns][token].
struct Activations {
  uint8_t* data;
  int64_t tokens, columns;
};

struct Format {
  int block_values, block_bytes;
  // Decodes `count` values as they are in a file.
  void (*decode)(const uint8_t* from, int64_t count, float* values);
  // Stores values. Null unless a cache can have this type.
  void (*encode)(const float* values, int64_t count, uint8_t* to);
  // Interleaves up to kLanes rows.
  void (*interleave)(const uint8_t* rows, int count, int64_t columns, uint8_t* strip);
  // Decodes one row of a strip.
  void (*extract)(uint8_t* strip, int lane, int64_t columns, float* values);
  // Decodes `count` columns of a strip, from a multiple of 32 on, and pads them to 32 with zeros.
  void (*slab)(uint8_t* strip, int64_t first, int count, Floats* columns);
  // The bytes of Activations that one token takes.
  int64_t (*token_bytes)(int64_t columns);
  void (*prepare)(const float* row, int64_t token, const Activations& into);
  // Makes token `to` the same as `from`, which is prepared.
  void (*copy)(const Activations& x, int64_t from, int64_t to);
  // Puts the products of `count` tokens, from `first` on, in sums[count][32], which are zeros.
  void (*multiply)(Strips panel, const Activations& x, int64_t first, int64_t count, float* sums,
                   uint8_t* unpacked);
  // Takes the rank of each value of the grid. Null unless the type has one.
  void (*set_grid)(std::span<const uint8_t> ranks);

  int64_t bytes(int64_t values) const { return values / block_values * block_bytes; }

  // One panel of a packed matrix.
  Strips panel(const Operand& w, int64_t index) const {
    int64_t strip = kLanes * bytes(w.width());
    return {w.data + index * strip, divide_up(w.rows(), kPanelRows) * strip};
  }

  // Packs up to 32 rows. Any others become zeros.
  void pack(const uint8_t* rows, int count, int64_t columns, Strips into) const {
    int64_t strip = kLanes * bytes(columns);
    for (int v = 0; v < kPanelVectors; ++v, count -= kLanes) {
      if (count < kLanes) std::memset(into[v], 0, strip);
      if (count > 0) interleave(rows + v * strip, std::min(count, kLanes), columns, into[v]);
    }
  }
};

const Format& format_of(Type type);

// Asks for the weights that are a little ahead in a strip. They go to the L2 cache, since the L1
// can wait for too few lines at once: on Zen 4, asking for them there costs a fifth of the speed.
template <int Bytes>
INLINE void prefetch_ahead(const uint8_t* weights) {
  UNROLL for (int at = 0; at < Bytes; at += 64) prefetch<2>(weights + 2560 + at);
}

}  // namespace ferrule
