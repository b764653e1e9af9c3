// The causal convolution, with a thread for each channel of each token. A token that is deep in its
// chain needs only x. The first taps - 1 need the pool, and the first one's thread takes them all.
// That thread also stores the state of a run that ends in the slot it started from, so a slot is
// never written while another thread has still to read it.
#include "activations.h"
#include "runs.h"

#define MOST_TAPS 8u

KERNEL causal_conv(Out pool, In runs, In positions, In sources, In targets, In x, In w, Out y,
                   Fault fault, uint channels, uint taps, Size tokens, Size run_count, Size slots,
                   Size count) {
  if (item_id() >= count) return;
  Runs r;
  READ_RUNS(r);
  uint first = item_id() / channels, channel = item_id() % channels, kept = taps - 1u, depth = 0u;
  while (depth < kept && goes_on(r, first - depth)) ++depth;
  if (depth != 0u && depth < kept) return;
  bool leads = depth == 0u;
  uint run = run_of(r, first), source = leads ? slot_before(r, first) : NO_SLOT;
  bool in_place = load(sources, run) == load(targets, run);

  // Entry i is for the input i tokens back.
  float weights[MOST_TAPS], seen[MOST_TAPS];
  UNROLLED for (uint i = 0u; i < MOST_TAPS; ++i) {
    weights[i] = i < taps ? load_float(w, channel * taps + kept - i) : 0.0f;
    seen[i] = 0.0f;
    if (i < kept && !leads) seen[i] = load_float(x, (first - 1u - i) * channels + channel);
    if (i < kept && source != NO_SLOT) {
      seen[i] = as_float(reload(pool, (source * kept + kept - 1u - i) * channels + channel));
    }
  }
  uint token = first;
  do {
    UNROLLED for (uint i = 1u; i < MOST_TAPS; ++i) seen[MOST_TAPS - i] = seen[MOST_TAPS - 1u - i];
    seen[0] = load_float(x, token * channels + channel);
    float sum = 0.0f;
    uint target = leads || !in_place ? slot_after(r, token) : NO_SLOT;
    UNROLLED for (uint i = 0u; i < MOST_TAPS; ++i) {
      if (i < taps) sum = mad(weights[i], seen[i], sum);
      if (i < kept && target != NO_SLOT) {
        store_float(pool, (target * kept + kept - 1u - i) * channels + channel, seen[i]);
      }
    }
    store_float(y, token * channels + channel, gated(SILU, sum, 1.0f));
    ++token;
  } while (leads && token < first + kept && goes_on(r, token));

  uint end = leads && in_place ? run_start(r, run + 1u) : 0u;
  uint last_target = end > first + kept ? slot_after(r, end - 1u) : NO_SLOT;
  for (uint i = 0u; i < kept && last_target != NO_SLOT; ++i) {
    uint bits = load(x, (end - kept + i) * channels + channel);
    store(pool, (last_target * kept + i) * channels + channel, bits);
  }
}
