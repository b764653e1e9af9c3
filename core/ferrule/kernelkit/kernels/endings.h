// What a product does with each result, given the same place in another tensor.
#include "activations.h"
#include "arithmetic.h"

#define PLAIN 0u
#define ADDED 1u  // Adds a residual.
#define GATED 2u  // Applies a gate. The number of its activation is added to this.

FUNCTION float finish(uint ending, float product, In other, uint at) {
  if (ending == ADDED) return product + load_float(other, at);
  return ending >= GATED ? gated(ending - GATED, load_float(other, at), product) : product;
}
