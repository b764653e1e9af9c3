// Flash attention over a paged cache. A task is a run of one sequence's tokens and one KV head, so
// all the query heads of a group share each read of K and V. When that gives too few tasks, as in
// decode, segments become tasks too, and a second pass merges them.
#include <numbers>
#include <vector>

#include "attention_tile.h"
#include "format.h"
#include "kernel.h"

namespace ferrule {
namespace {

// Calls `function` with the reader of a cache's type.
template <class Function>
void with_reader(Type type, const Function& function) {
  type == Type::kF16    ? function(F16())
  : type == Type::kF32  ? function(F32())
  : type == Type::kQ8_0 ? function(CachedQ8_0())
                        : function(CachedQ4_0());
}

void mix(Type type, int count, Rows values, int first, int end, const Scores* weights,
         Partials results) {
  with_reader(type, [&]<class F>(F) {
    with_constant<kQueries>(
        count, [&](auto queries) { mix_values<F, queries>(values, first, end, weights, results); });
  });
}

class Attention {
 public:
  explicit Attention(const Call& call)
      : q_(call.in[0]),
        table_(call.in[4]),
        keys_(call.in[5]),
        values_(call.in[6]),
        out_(call.out[0]),
        positions_(call.in[2].ints()),
        ends_(call.in[3].ints()),
        sinks_(call.in.size() > 7 ? call.in[7].floats() : nullptr),
        scale_(call.attrs[0] * std::numbers::log2e),
        window_(call.attrs[1]),
        kv_heads_(keys_.shape[1]),
        page_size_(keys_.shape[2]),
        group_(q_.shape[1] / kv_heads_),
        partial_bytes_(Partial::bytes(values_.width())) {
    find_runs(call.in[1]);
  }

  void run(Workers& workers) const {
    int64_t units = runs_.size() * kv_heads_, segments = 0, queries = 0;
    for (const Run& run : runs_) {
      segments = std::max(segments, run.segments());
      queries = std::max(queries, run.tokens * group_);
    }
    bool split =
        workers.count() > 1 && segments > 1 && units < 4 * workers.count() && queries <= 16;
    int64_t kept = split ? units * segments : 0, own = Scratch(*this, queries, nullptr).bytes;
    uint8_t* scratch = workers.scratch(workers.count() * own + kept * queries * partial_bytes_);
    Partials parts{scratch + workers.count() * own, partial_bytes_};
    // Heads are outermost, so that every worker's share has early and late tokens alike.
    auto place = [&](int64_t unit, int64_t segment) {
      return Place{&runs_[unit % runs_.size()], int64_t(unit / runs_.size()) % kv_heads_, segment};
    };
    auto after = [&](int64_t unit, int64_t segment) {
      bool last = segment + 1 >= place(unit, 0).run->segments();
      return last ? place(unit + 1, 0) : place(unit, segment + 1);
    };
    parallel(workers, kept, [&](int64_t task, int worker) {
      int64_t unit = task / segments, segment = task % segments;
      Partials results = parts.from(task * queries);
      for (int64_t i = 0; i < queries; ++i) results[i].total = 0;
      if (segment < place(unit, 0).run->segments())
        attend(place(unit, segment), after(unit, segment), {*this, queries, scratch + worker * own},
               results);
    });
    auto gather = [&](int64_t unit, int worker) {
      Scratch room(*this, queries, scratch + worker * own);
      const Run& run = *place(unit, 0).run;
      for (int64_t i = 0; i < queries; ++i) room.merged[i].total = 0;
      for (int64_t segment = 0; segment < run.segments(); ++segment) {
        if (!split) attend(place(unit, segment), after(unit, segment), room, room.merged);
        for (int64_t i = 0; split && i < queries; ++i)
          room.merged[i].merge(parts[(unit * segments + segment) * queries + i], values_.width());
      }
      divide(run, place(unit, 0).head, room.merged);
    };
    if (split) return parallel_rows(workers, units, segments * queries * values_.width(), gather);
    parallel(workers, units, gather);
  }

 private:
  static constexpr int64_t kRunQueries = 192;

  struct Run {
    int64_t token, tokens;
    const int32_t* pages;
    int64_t first, end;  // The keys that any of its tokens sees.

    int64_t segments() const {
      return first < end ? divide_up(end, kSegment) - first / kSegment : 0;
    }
  };

  struct Place {
    const Run* run;
    int64_t head, segment;  // The segment is counted from the run's first.

    int64_t start() const { return (run->first / kSegment + segment) * kSegment; }
    int within(int64_t key) const { return std::clamp<int64_t>(key - start(), 0, kSegment); }
  };

  // What one worker needs for a run of up to `count` queries.
  struct Scratch {
    Scratch(const Attention& of, int64_t count, uint8_t* memory) {
      Carver carver{memory};
      int64_t floats = std::max(kTileKeys * round_up(of.keys_.width(), kLanes),
                                kSegment * round_up(of.values_.width(), kLanes));
      scores = carver.take<Scores>(count);
      staged = carver.take(floats);
      queries = carver.take<Query>(count);
      latest = {carver.take<uint8_t>(kQueries * of.partial_bytes_), of.partial_bytes_};
      merged = {carver.take<uint8_t>(count * of.partial_bytes_), of.partial_bytes_};
      bytes = carver.bytes;
    }

    int64_t bytes = 0;
    Scores* scores;
    float* staged;  // A tile of keys, and then all the values.
    Query* queries;
    Partials latest, merged;
  };

  int64_t first_key(int64_t token) const {
    return window_ ? std::max<int64_t>(0, positions_[token] - window_ + 1) : 0;
  }

  void find_runs(const Operand& sequences) {
    check_indices("sequence", sequences, table_.shape[0]);
    for (int64_t token = 0; token < q_.shape[0]; ++token) {
      const int32_t* pages = table_.ints() + sequences.ints()[token] * table_.width();
      int64_t first = first_key(token), end = ends_[token];
      Run* last = runs_.empty() ? nullptr : &runs_.back();
      // Tokens share a run only if their keys overlap, so that a run never reads an unused page.
      if (last && last->pages == pages && (last->tokens + 1) * group_ <= kRunQueries &&
          std::max(first, last->first) < std::min(end, last->end)) {
        *last = {last->token, last->tokens + 1, pages, std::min(first, last->first),
                 std::max(end, last->end)};
      } else {
        runs_.push_back({token, 1, pages, first, end});
      }
    }
    for (const Run& run : runs_) {
      if (!run.segments()) continue;
      check_index("key position", run.end - 1, table_.width() * page_size_);
      for (int64_t i = run.first / page_size_; i < divide_up(run.end, page_size_); ++i)
        check_index("page", run.pages[i], keys_.shape[0]);
    }
  }

  // The row of q, and of the output, of a run's query.
  int64_t row_of(const Run& run, int64_t head, int64_t query) const {
    return ((run.token + query / group_) * kv_heads_ + head) * group_ + query % group_;
  }

  using Addresses = const uint8_t* [kSegment];

  // Finds a segment's rows in a pool. Those that the run does not see repeat one that it does.
  void locate(Place place, const Operand& pool, Addresses& rows) const {
    int first = place.within(place.run->first), end = place.within(place.run->end);
    if (first >= end) return void(std::fill_n(rows, kSegment, pool.data));
    int64_t bytes = format_of(pool.type).bytes(pool.width());
    for (int key = first; key < end;) {
      int64_t position = place.start() + key, offset = position % page_size_;
      int64_t page = place.run->pages[position / page_size_];
      const uint8_t* row =
          pool.data + ((page * kv_heads_ + place.head) * page_size_ + offset) * bytes;
      for (int stop = std::min<int64_t>(end, key + page_size_ - offset); key < stop; row += bytes)
        rows[key++] = row;
    }
    std::fill(rows, rows + first, rows[first]);
    std::fill(rows + end, rows + kSegment, rows[first]);
  }

  // The keys that any of `count` queries sees.
  static std::pair<int, int> reach(const Query* queries, int count) {
    int first = kSegment, end = 0;
    for (const Query& query : std::span(queries, count))
      if (!query.blind()) first = std::min(first, query.first), end = std::max(end, query.end);
    return {first, end};
  }

  // Merges one segment into the Partial of each of a run's queries.
  void attend(Place place, Place next, const Scratch& room, Partials merged) const {
    const Run& run = *place.run;
    for (int64_t token = 0; token < run.tokens; ++token) {
      const float* values =
          q_.floats() + row_of(run, place.head, 0) * q_.width() + token * q_.span(1, 3);
      int first = place.within(first_key(run.token + token));
      int end = place.within(ends_[run.token + token]);
      for (int64_t i = 0; i < group_; ++i)
        room.queries[token * group_ + i] = {values + i * q_.width(), first, end};
    }
    Addresses keys, values, later;
    locate(place, keys_, keys);
    locate(place, values_, values);
    locate(next, keys_, later);
    std::span queries(room.queries, run.tokens * group_);
    auto bytes = [](const Operand& pool) { return format_of(pool.type).bytes(pool.width()); };
    score(queries, {keys, values, keys_.width(), bytes(values_)}, room);
    weigh(queries, {values, later, values_.width(), bytes(keys_)}, room, merged);
  }

  void score(std::span<const Query> queries, Rows keys, const Scratch& room) const {
    auto [first, end] = reach(queries.data(), queries.size());
    for (int key = first / kTileKeys * kTileKeys; key < end; key += kTileKeys) {
#ifdef FERRULE_TURNS_HALVES
      if (queries.size() == 1 && keys_.type == Type::kF16 && keys.width % 16 == 0) {
        score_unstaged(keys, scale_, queries[0].values, key, room.scores[0]);
        continue;
      }
#endif
      with_reader(keys_.type, [&]<class F>(F) { stage_keys<F>(keys, key, room.staged); });
      for (size_t i = 0; i < queries.size(); i += kQueries) {
        with_constant<kQueries>(queries.size() - i, [&](auto count) {
          auto [from, to] = reach(&queries[i], count);
          if (from < key + kTileKeys && to > key)
            score_keys<count>(room.staged, keys.width, scale_, &queries[i], key, room.scores + i);
        });
      }
    }
  }

  void weigh(std::span<const Query> queries, Rows values, const Scratch& room,
             Partials merged) const {
    Type type = values_.type;
    Addresses staged;
    if (queries.size() > 2 * kQueries) {  // Enough of them to repay decoding the values once.
      auto [first, end] = reach(queries.data(), queries.size());
      with_reader(type, [&]<class F>(F) { stage_values<F>(values, first, end, room.staged); });
      int64_t width = round_up(values.width, kLanes);
      for (int key = 0; key < kSegment; ++key)
        staged[key] = reinterpret_cast<const uint8_t*>(room.staged + key * width);
      values = {staged, nullptr, width, 0};
      type = Type::kF32;
    }
    for (size_t done = 0; done < queries.size(); done += kQueries, values.next_bytes = 0) {
      int count = std::min<size_t>(kQueries, queries.size() - done);
      auto [first, end] = reach(&queries[done], count);
      if (first >= end) continue;
      Scores* weights = room.scores + done;
      for (int i = 0; i < count; ++i)
        soften(queries[done + i], first, end, weights[i], room.latest[i]);
      mix(type, count, values, first, end, weights, room.latest);
      for (int i = 0; i < count; ++i) {
        // A zero weight does not cancel a NaN or an infinity that only a neighbour sees.
        const Query& query = queries[done + i];
        bool sees_part = !query.blind() && query.end - query.first < end - first;
        if (sees_part && room.latest[i].has_nan(values_.width())) [[unlikely]]
          mix(type, 1, values, query.first, query.end, weights + i, room.latest.from(i));
        merged[done + i].merge(room.latest[i], values_.width());
      }
    }
  }

  void divide(const Run& run, int64_t head, Partials merged) const {
    int64_t width = values_.width();
    for (int64_t i = 0; i < run.tokens * group_; ++i) {
      Partial& result = merged[i];
      float* out = out_.floats() + row_of(run, head, i) * width;
      if (result.total == 0) {
        std::fill_n(out, width, 0.f);
        continue;
      }
      float inverse = 1 / result.total;
      if (sinks_) {
        float sink = sinks_[head * group_ + i % group_] * std::numbers::log2e_v<float>;
        inverse = 1 / (result.total + std::exp2(sink - result.peak));
      }
      for (int64_t column = 0; column < width; ++column)
        out[column] = result.mixed()[column] * inverse;
    }
  }

  const Operand &q_, &table_, &keys_, &values_, &out_;
  const int32_t *positions_, *ends_;
  const float* sinks_;
  const float scale_;
  const int64_t window_, kv_heads_, page_size_, group_, partial_bytes_;
  std::vector<Run> runs_;
};

}  // namespace

KERNEL(attention) { Attention(call).run(call.workers); }
KERNEL(sink_attention) { Attention(call).run(call.workers); }

}  // namespace ferrule
