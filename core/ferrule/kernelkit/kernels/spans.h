// Which tokens meet which matrix. A plain product has no `experts`. With experts, the matrix is a
// stack, and a product's tokens are the pairs of a token and one of its slots.

// A bad id is reported, and the first expert stands in.
FUNCTION uint expert_of(In ids, Fault fault, uint experts, uint pair) {
  if (experts == 0u) return 0u;
  uint id = load(ids, pair);
  if (id >= experts) report(fault, id, experts);
  return id < experts ? id : 0u;
}

// A tile's tokens: up to `length` from `first`, and none from `end`. It may be empty. With experts,
// the tokens are in the order of `group_pairs`, whose `routes` has four words for each span, and
// then each token's pair.
STRUCT(Span) {
  uint first;
  uint end;
  uint expert;
};

FUNCTION uint span_count(uint experts, uint tokens, uint length) {
  return experts == 0u ? (tokens + length - 1u) / length : tokens / length + experts;
}

FUNCTION Span span_at(In routes, uint experts, uint tokens, uint length, uint index) {
  Span span;
  span.first = index * length;
  span.end = tokens;
  span.expert = 0u;
  if (experts != 0u) {
    uvec4 listed = load4(routes, index);
    span.first = listed.x;
    span.end = listed.y;
    span.expert = listed.z;
  }
  return span;
}

// The row of the result that a token of any of the `spans` has.
FUNCTION uint result_row(In routes, uint experts, uint spans, uint token) {
  return experts == 0u ? token : load(routes, 4u * spans + token);
}
