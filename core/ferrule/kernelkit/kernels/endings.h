// What a product does with each result, given the same place in another tensor.
#include "arithmetic.h"

#define PLAIN 0u
#define ADDED 1u  // Adds a residual.
#define GATED 2u  // Multiplies by the SiLU of a gate.

FUNCTION float finish(uint ending, float product, In other, uint at) {
  if (ending == ADDED) return product + load_float(other, at);
  return ending == GATED ? product * silu(load_float(other, at)) : product;
}
