// A query's whole sum of weights, with its head's sink. The sum is relative to the score `peak`.
// `sink_count` is the number of heads, or 0 if they have no sinks, and `row` is the query's in y.
FUNCTION float with_sink(In sinks, uint sink_count, uint row, float peak, float total) {
  return sink_count == 0u ? total : total + exp(load_float(sinks, row % sink_count) - peak);
}
