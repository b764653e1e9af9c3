// The word that tells a kernel how a tensor is stored. Its low four bits hold one of these kinds.
#define WORDS 0u
#define F16 1u
#define BF16 2u
#define STORED_Q8_0 3u  // As in a file: a half, then 32 signed bytes. States are so.
#define STORED_Q4_0 4u  // Likewise: a half, then 16 bytes, whose low nibbles come first.
#define PLANES 8u

// For planes, the rest of the word describes a group of 32 values, each of which is
// scale * (code - zero) + minimum. A side is 16 values of a group.
#define BITS_AT 4u     // The whole words that a group has.
#define SPARE_AT 8u    // Half the number of bits that it has besides, in narrower planes.
#define FACTOR_AT 12u  // How many of the spare bits make one scale. Those come first.
#define SIDED_AT 17u   // Whether each side has a scale of its own.
#define SCHEME_AT 18u
#define CODING_AT 21u
#define ZERO_AT 24u    // The zero is 0 or a power of two, and this is its length in bits.
#define HIGH_AT 28u    // The bits of a grid's index past the eighth. They are spare bits too.
#define PARITY_AT 30u  // Whether every eighth sign is implied, which frees four more spare bits.

// Schemes: what a scale is. A block is 8 groups.
#define DIRECT 0u       // The factor, which is a half.
#define DIRECT_PAIR 1u  // One of two halves for each group. The other is the minimum.
#define NESTED 2u       // The block's half, times the factor less half of its range.
#define NESTED_PAIR 3u  // Its two halves, times the factor's two halves: the scale and -minimum.
#define NESTED_ODD 4u   // The block's half, times (2 * factor + 1) / 8.
#define BLOCKWISE 5u    // The block's half.
#define E8M0 6u         // Half of the factor, which is an 8-bit float: a power of two.
#define E4M3 7u         // The same, with four bits of exponent and three of mantissa.

// Codings: what a code is. Each of the last three looks runs of codes up in a grid.
#define LINEAR 0u
#define NON_LINEAR 1u  // One of IQ4_NL's levels.
#define E2M1 2u        // Twice a 4-bit float.
#define TRITS 3u       // One of five digits in base 3 that share a byte.
#define FOURS 4u       // An entry is four magnitudes, and each has a sign.
#define EIGHTS 5u      // An entry is eight magnitudes, of 8, 25 or 43, and each has a sign.
#define NUDGED 6u      // An entry is eight of -8, 0 or 8, and all have 1 added or taken off.

FUNCTION uint low_bits(uint word, uint count) { return word & ((1u << count) - 1u); }

FUNCTION uint kind_of(uint format) { return format & 15u; }
FUNCTION bool is_stored(uint format) { return format == STORED_Q8_0 || format == STORED_Q4_0; }
FUNCTION uint bits_of(uint format) { return format >> BITS_AT & 15u; }
FUNCTION uint spare_bits_of(uint format) { return 2u * (format >> SPARE_AT & 15u); }
FUNCTION uint factor_bits_of(uint format) { return format >> FACTOR_AT & 31u; }
FUNCTION bool is_sided(uint format) { return (format >> SIDED_AT & 1u) != 0u; }
FUNCTION uint scheme_of(uint format) { return format >> SCHEME_AT & 7u; }
FUNCTION uint coding_of(uint format) { return format >> CODING_AT & 7u; }
FUNCTION uint zero_of(uint format) { return 1u << (format >> ZERO_AT & 15u) >> 1u; }
FUNCTION uint high_bits_of(uint format) { return format >> HIGH_AT & 3u; }
FUNCTION bool has_parity(uint format) { return (format >> PARITY_AT & 1u) != 0u; }

FUNCTION bool has_minimum(uint format) {
  return scheme_of(format) == DIRECT_PAIR || scheme_of(format) == NESTED_PAIR;
}
FUNCTION bool has_codebook(uint format) {
  return coding_of(format) == NON_LINEAR || coding_of(format) == E2M1;
}
// Whether a group's codes take more than shifts and masks to get at.
FUNCTION bool is_compressed(uint format) { return coding_of(format) >= TRITS; }
