// Into how many parts attention splits each token's keys, when there is room for the parts of
// `room` tokens. The fewer the tokens, the more splits it takes to keep a device busy.
FUNCTION uint split_count(uint tokens, uint room, uint most) {
  uint splits = tokens == 0u ? 1u : room / tokens;
  return splits < 1u ? 1u : splits > most ? most : splits;
}
