// All that the kernels know about a weight type, as one table of functions.
#pragma once

#include "../abi.h"
#include "simd.h"

namespace ferrule {

// A matrix is repacked, losslessly and at the same size, into panels of 32 interleaved rows. Each
// lane of a vector then owns one output, so a product needs no horizontal sums, and each output is
// summed in column order whatever the batch, the tile or the thread.
constexpr int kPanelRows = 32;
constexpr int kPanelVectors = kPanelRows / kLanes;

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
  // Interleaves up to 32 rows. Any others become zeros.
  void (*pack)(const uint8_t* rows, int count, int64_t columns, uint8_t* panel);
  // Decodes one row of a panel.
  void (*extract)(const uint8_t* panel, int row, int64_t columns, float* values);
  // The bytes of Activations that one token takes.
  int64_t (*token_bytes)(int64_t columns);
  void (*prepare)(const float* row, int64_t token, const Activations& into);
  // Adds the products of `count` tokens, from `first` on, to sums[count][32].
  void (*multiply)(const uint8_t* panel, const Activations& x, int64_t first, int64_t count,
                   float* sums, uint8_t* unpacked);

  int64_t bytes(int64_t values) const { return values / block_values * block_bytes; }
};

const Format& format_of(Type type);

// Asks for weights well before they are needed: the hardware's prefetcher stops at every 4 KB.
template <int Bytes>
INLINE void prefetch_ahead(const uint8_t* weights) {
  constexpr int kDistance = 2048;
  UNROLL for (int at = 0; at < Bytes; at += 64) __builtin_prefetch(weights + kDistance + at);
}

}  // namespace ferrule
