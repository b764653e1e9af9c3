// Flash attention over a paged cache. A task is a run of one sequence's tokens and one KV head, so
// all the query heads of a group share each read of K and V. When that gives too few tasks, as in
// decode, segments become tasks too, and a second pass merges them.
#include <vector>

#include "attention_tile.h"
#include "format.h"
#include "kernel.h"

namespace ferrule {
namespace {

using ScoreKeys = void (*)(const Segment&, const Query*, int, int, Scores*);
using MixValues = void (*)(const Segment&, const Query*, int, int, const Scores*);

struct TileKernels {
  ScoreKeys score;
  MixValues mix;
};

TileKernels tile_kernels(const Operand& pool, int count) {
  TileKernels found;
  with_constant<kQueries>(count, [&](auto queries) {
    auto of = [&]<class F>(F) {
      auto score =
          pool.width() % kLanes ? score_keys<F, queries, true> : score_keys<F, queries, false>;
      return TileKernels{score, mix_values<F, queries>};
    };
    found = pool.type == Type::kF16   ? of(F16())
            : pool.type == Type::kF32 ? of(F32())
                                      : of(CachedQ8_0());
  });
  return found;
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
        scale_(call.attrs[0]),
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
    int64_t bytes = queries * partial_bytes_;
    bool split =
        workers.count() > 1 && segments > 1 && units < 4 * workers.count() && queries <= 16;
    int64_t kept = split ? units * segments : 0;
    uint8_t* scratch = workers.scratch((kept + 2 * workers.count()) * bytes);
    parallel(workers, kept, [&](int64_t task, int) {
      // Heads are innermost here: a page holds them side by side, so reads run on from task to
      // task.
      int64_t unit = task % units, segment = task / units;
      const Run& run = runs_[unit / kv_heads_];
      if (segment < run.segments())
        attend(run, unit % kv_heads_, segment, scratch + (unit * segments + segment) * bytes);
    });
    auto gather = [&](int64_t unit, int worker) {
      // Heads are outermost, so that every worker's share has early and late tokens alike.
      int64_t index = unit % runs_.size(), head = unit / runs_.size();
      const Run& run = runs_[index];
      uint8_t *merged = scratch + (kept + 2 * worker) * bytes, *latest = merged + bytes;
      for (int64_t i = 0; i < run.tokens * group_; ++i) partial(merged, i).total = 0;
      for (int64_t segment = 0; segment < run.segments(); ++segment) {
        if (split) {
          latest = scratch + ((index * kv_heads_ + head) * segments + segment) * bytes;
        } else {
          attend(run, head, segment, latest);
        }
        for (int64_t i = 0; i < run.tokens * group_; ++i)
          partial(merged, i).merge(partial(latest, i), values_.width());
      }
      divide(run, head, merged);
    };
    if (split) return parallel_rows(workers, units, segments * queries * values_.width(), gather);
    parallel(workers, units, gather);
  }

 private:
  static constexpr int64_t kRunQueries = 48;

  struct Run {
    int64_t token, tokens;
    const int32_t* pages;
    int64_t first, end;  // The keys that any of its tokens sees.

    int64_t segments() const {
      return first < end ? divide_up(end, kSegment) - first / kSegment : 0;
    }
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

  Partial& partial(uint8_t* partials, int64_t index) const {
    return *reinterpret_cast<Partial*>(partials + index * partial_bytes_);
  }

  // The row of q, and of the output, of a run's query.
  int64_t row_of(const Run& run, int64_t head, int64_t query) const {
    return ((run.token + query / group_) * kv_heads_ + head) * group_ + query % group_;
  }

  void locate(const Run& run, int64_t head, int64_t start, Segment& segment) const {
    segment.key_width = keys_.width();
    segment.value_width = values_.width();
    segment.key_bytes = format_of(keys_.type).bytes(keys_.width());
    segment.value_bytes = format_of(values_.type).bytes(values_.width());
    segment.scale = scale_;
    int first = std::max(run.first, start) - start,
        end = std::min<int64_t>(run.end - start, kSegment);
    for (int key = first; key < end;) {
      int64_t page = run.pages[(start + key) / page_size_], offset = (start + key) % page_size_;
      for (int64_t row = (page * kv_heads_ + head) * page_size_; offset < page_size_ && key < end;
           ++offset, ++key) {
        segment.keys[key] = keys_.data + (row + offset) * segment.key_bytes;
        segment.values[key] = values_.data + (row + offset) * segment.value_bytes;
      }
    }
    segment.prefetch(first, end);
    std::fill(segment.keys + first / 4 * 4, segment.keys + first, segment.keys[first]);
    std::fill(segment.keys + end, segment.keys + round_up(end, 4), segment.keys[first]);
  }

  // Gives each of a run's queries its Partial for the run's segment number `index`.
  void attend(const Run& run, int64_t head, int64_t index, uint8_t* partials) const {
    int64_t start = (run.first / kSegment + index) * kSegment;
    Segment segment;
    locate(run, head, start, segment);
    for (int64_t done = 0; done < run.tokens * group_; done += kQueries) {
      int count = std::min<int64_t>(kQueries, run.tokens * group_ - done), first = kSegment,
          end = 0;
      Query queries[kQueries];
      for (int i = 0; i < count; ++i) {
        int64_t token = run.token + (done + i) / group_;
        auto within = [&](int64_t key) {
          return int(std::clamp<int64_t>(key - start, 0, kSegment));
        };
        queries[i] = {q_.floats() + row_of(run, head, done + i) * q_.width(),
                      within(first_key(token)), within(ends_[token]), &partial(partials, done + i)};
        queries[i].result->total = 0;
        if (queries[i].first >= queries[i].end) continue;
        first = std::min(first, queries[i].first);
        end = std::max(end, queries[i].end);
      }
      if (first >= end) continue;
      alignas(64) Scores scores[kQueries];
      tile_kernels(keys_, count).score(segment, queries, first, end, scores);
      for (int i = 0; i < count; ++i) soften(queries[i], first, end, scores[i]);
      tile_kernels(values_, count).mix(segment, queries, first, end, scores);
      // A zero weight does not cancel a NaN or an infinity that only a neighbour sees.
      for (int i = 0; i < count; ++i) {
        const Query& query = queries[i];
        bool sees_part = query.first < query.end && query.end - query.first < end - first;
        if (sees_part && query.result->has_nan(values_.width())) [[unlikely]]
          tile_kernels(values_, 1).mix(segment, &query, query.first, query.end, scores + i);
      }
    }
  }

  void divide(const Run& run, int64_t head, uint8_t* merged) const {
    int64_t width = values_.width();
    for (int64_t i = 0; i < run.tokens * group_; ++i) {
      Partial& result = partial(merged, i);
      float* out = out_.floats() + row_of(run, head, i) * width;
      if (result.total == 0) {
        std::fill_n(out, width, 0.f);
        continue;
      }
      float inverse = 1 / result.total;
      for (int64_t column = 0; column < width; ++column)
        out[column] = result.mixed()[column] * inverse;
    }
  }

  const Operand &q_, &table_, &keys_, &values_, &out_;
  const int32_t *positions_, *ends_;
  const float scale_;
  const int64_t window_, kv_heads_, page_size_, group_, partial_bytes_;
  std::vector<Run> runs_;
};

}  // namespace

KERNEL(attention) { Attention(call).run(call.workers); }

}  // namespace ferrule
