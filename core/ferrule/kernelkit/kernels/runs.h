// The runs of a recurrent op. A chain is a run and those that go on from it. A kernel carries the
// state along a chain, so it never reads a slot that the same launch has written. A bad index is
// reported, and nothing is read or written by it.
#define NO_SLOT 0xffffffffu

STRUCT(Runs) {
  In runs;
  In positions;
  In sources;
  In targets;
  Fault fault;
  uint tokens;
  uint run_count;
  uint slots;
};

// Fills a Runs from the parameters of these names.
#define READ_RUNS(r)       \
  r.runs = runs;           \
  r.positions = positions; \
  r.sources = sources;     \
  r.targets = targets;     \
  r.fault = fault;         \
  r.tokens = tokens;       \
  r.run_count = run_count; \
  r.slots = slots

FUNCTION uint run_of(Runs r, uint token) {
  uint run = load(r.runs, token);
  if (run >= r.run_count) report(r.fault, run, r.run_count);
  return run < r.run_count ? run : 0u;
}

// The first token that is in this run or a later one, or else the count of tokens.
FUNCTION uint run_start(Runs r, uint run) {
  uint low = 0u, high = r.tokens;
  while (low < high) {
    uint middle = (low + high) / 2u;
    if (load(r.runs, middle) < run) {
      low = middle + 1u;
    } else {
      high = middle;
    }
  }
  return low;
}

// Whether there is such a token, and it takes its state from the one before it.
FUNCTION bool goes_on(Runs r, uint token) {
  if (token == 0u || token >= r.tokens) return false;
  uint run = run_of(r, token), before = run_of(r, token - 1u);
  if (run == before) return true;
  return load(r.positions, token) != 0u && load(r.sources, run) == load(r.targets, before);
}

FUNCTION uint checked_slot(Runs r, uint slot) {
  if (slot >= r.slots) report(r.fault, slot, r.slots);
  return slot < r.slots ? slot : NO_SLOT;
}

// Where the state is before a chain's first token, or NO_SLOT for zeros.
FUNCTION uint slot_before(Runs r, uint token) {
  if (load(r.positions, token) == 0u) return NO_SLOT;
  return checked_slot(r, load(r.sources, run_of(r, token)));
}

// Where the state goes after a token, or NO_SLOT if its run has more.
FUNCTION uint slot_after(Runs r, uint token) {
  uint run = run_of(r, token);
  if (token + 1u < r.tokens && run_of(r, token + 1u) == run) return NO_SLOT;
  return checked_slot(r, load(r.targets, run));
}
