// Into how many parts attention splits each token's keys, when there is room for the parts of
// `room` tokens. The fewer the tokens, the more splits it takes to keep a device busy.
FUNCTION uint split_count(uint tokens, uint room, uint most) {
  uint splits = tokens == 0u ? 1u : room / tokens;
  return splits < 1u ? 1u : splits > most ? most : splits;
}

// Blocks of keys are dealt to the splits by position. This is a split's first, from `block` on.
FUNCTION uint first_block(uint block, uint split, uint splits) {
  return block + (split + splits - block % splits) % splits;
}
