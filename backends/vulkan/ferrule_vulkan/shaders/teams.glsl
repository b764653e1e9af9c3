// A team is LANES neighbouring threads, a power of two, that share some sums. The whole work group
// must call these together.

#if SUBGROUPS

vec4 team_sum(vec4 part) {
  [[unroll]] for (uint bit = 0u; bit < 7u; ++bit) {
    if (1u << bit < LANES) part += subgroupShuffleXor(part, 1u << bit);
  }
  return part;
}

// The largest count among the teams that must take their steps together.
uint longest(uint steps) { return subgroupMax(steps); }

#else

shared vec4 team_parts[THREADS];
shared uint team_steps;

vec4 team_sum(vec4 part) {
  team_parts[thread_id()] = part;
  barrier();
  vec4 total = vec4(0.0);
  [[dont_unroll]] for (uint lane = 0u; lane < LANES; ++lane) {
    total += team_parts[thread_id() / LANES * LANES + lane];
  }
  barrier();
  return total;
}

uint longest(uint steps) {
  if (thread_id() == 0u) team_steps = 0u;
  barrier();
  atomicMax(team_steps, steps);
  barrier();
  return team_steps;
}

#endif
