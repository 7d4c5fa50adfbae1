#include "decoder/attention.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "base/rounding.h"
#include "decoder/stages.h"
#include "weight/elements.h"

namespace woq::decoder {
namespace {

// With fewer queries to a head of keys, most lanes of a tile would be idle.
constexpr int64_t kTiledFrom = 9;
// Below this many products, a parallel region costs more than it saves.
constexpr int64_t kParallelFrom = int64_t{1} << 16;

// The queries of a head of keys are numbered by position, and then by their head in the group.
struct Task {
  const Sequence* sequence;
  int64_t head;
  int64_t first;
  int count;
  // For few queries:
  int first_key = 0;
  int keys = 0;
  int64_t partials = -1;  // where the first query's partial goes
  int64_t stride = 0;
};

struct Join {
  int64_t partials;
  int count;
  std::byte* out;
};

class Attending {
 public:
  Attending(const Attention& problem, std::byte* out)
      : problem_(problem), out_(out), group_(problem.q.heads / problem.k.heads) {
    visible_.resize(problem.q.batch * problem.q.positions);
    for (const Sequence& sequence : problem.sequences) {
      for (int64_t i = 0; i < sequence.queries; ++i) {
        const Visible visible = visible_[place_of(sequence, i)] = find_visible(sequence, i);
        products_ += (visible.end - visible.begin) * problem.q.heads * problem.q.size;
      }
      const bool tiled = sequence.queries > 1 && sequence.queries * group_ >= kTiledFrom;
      for (int64_t head = 0; head < problem.k.heads; ++head) {
        tiled ? add_tiles(sequence, head) : add_chunks(sequence, head);
      }
    }
    partials_.resize(partial_floats_);
  }

  void run(int threads) {
    parallel_for(tasks_.size(), products_ < kParallelFrom ? 1 : threads,
                 [&](int64_t index) { run_task(index); });
    parallel_for(joins_.size(), partial_floats_ < kParallelFrom ? 1 : threads, [&](int64_t index) {
      const Join& join = joins_[index];
      stages_.join(partials_.data() + join.partials, join.count, problem_.v.size, join.out,
                   problem_.dtype);
    });
  }

 private:
  int64_t place_of(const Sequence& sequence, int64_t position) const {
    return sequence.batch * problem_.q.positions + sequence.first_query + position;
  }

  Visible find_visible(const Sequence& sequence, int64_t position) const {
    int64_t end = sequence.keys;
    if (problem_.causal) end = std::max<int64_t>(end - (sequence.queries - 1 - position), 0);
    if (problem_.mask.data == nullptr) return {0, static_cast<int32_t>(end), nullptr};
    const auto* row = reinterpret_cast<const uint8_t*>(
        problem_.mask.at(sequence.batch, 0, sequence.first_query + position) + sequence.first_key);
    int64_t begin = 0;
    while (end >= 8 && load_unaligned<uint64_t>(row + end - 8) == 0) end -= 8;
    while (end > 0 && row[end - 1] == 0) --end;
    while (begin + 8 <= end && load_unaligned<uint64_t>(row + begin) == 0) begin += 8;
    while (begin < end && row[begin] == 0) ++begin;
    const bool holes = std::memchr(row + begin, 0, end - begin) != nullptr;
    return {static_cast<int32_t>(begin), static_cast<int32_t>(end), holes ? row : nullptr};
  }

  Query query_of(const Sequence& sequence, int64_t key_head, int64_t number) const {
    const int64_t position = number / group_;
    const int64_t head = key_head * group_ + number % group_;
    const int64_t place = place_of(sequence, position);
    return {problem_.q.at(sequence.batch, head, sequence.first_query + position),
            out_ + (place * problem_.q.heads + head) * problem_.v.size * size_of(problem_.dtype),
            visible_[place]};
  }

  // The last tile first: under a causal mask it is the longest.
  void add_tiles(const Sequence& sequence, int64_t head) {
    const int64_t queries = sequence.queries * group_;
    const int64_t size = stages_.many_queries;
    for (int64_t first = (queries - 1) / size * size; first >= 0; first -= size) {
      tasks_.push_back({&sequence, head, first, static_cast<int>(std::min(size, queries - first))});
    }
  }

  // Chunks let more threads work than there are heads. They do not depend on the thread count.
  void add_chunks(const Sequence& sequence, int64_t head) {
    const int64_t floats = sizeof(Partial) / sizeof(float) + problem_.v.size;
    for (int64_t position = 0; position < sequence.queries; ++position) {
      const Visible& visible = visible_[place_of(sequence, position)];
      const int chunks = ceil_div(visible.end - visible.begin, kChunkKeys);
      const int64_t stride = chunks * floats;
      // Equal parts, so that each has the time to fetch the next.
      const int keys = chunks == 0 ? 0 : ceil_div(visible.end - visible.begin, chunks);
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const int first_key = visible.begin + chunk * keys;
        for (int64_t i = 0; i < group_; i += kFewQueries) {
          tasks_.push_back({&sequence, head, position * group_ + i,
                            static_cast<int>(std::min<int64_t>(kFewQueries, group_ - i)), first_key,
                            std::min(keys, visible.end - first_key),
                            partial_floats_ + i * stride + chunk * floats, stride});
        }
      }
      for (int64_t i = 0; i < group_; ++i, partial_floats_ += stride) {
        joins_.push_back(
            {partial_floats_, chunks, query_of(sequence, head, position * group_ + i).out});
      }
    }
  }

  HeadRows rows_of(const Heads& heads, const Task& task) const {
    const Sequence& sequence = *task.sequence;
    const bool indexed = problem_.key_rows != nullptr;
    return {heads.at(sequence.batch, task.head, indexed ? 0 : sequence.first_key),
            heads.position_stride, indexed ? problem_.key_rows + sequence.first_key : nullptr};
  }

  // The tasks of a chunk fetch the next one's keys and values, each product an equal share.
  void find_ahead(size_t index, Ahead (&ahead)[2]) const {
    const int64_t turns = ceil_div(group_, kFewQueries);
    const int64_t turn = tasks_[index].first % group_ / kFewQueries;
    if (index - turn + turns >= tasks_.size()) return;
    const Task& next = tasks_[index - turn + turns];
    for (int i = 0; i < 2; ++i) {
      const Heads& heads = 2 * turn + i < turns ? problem_.k : problem_.v;
      const int64_t part = (2 * turn + i) % turns;
      const int begin = next.keys * part / turns;
      const int end = next.keys * (part + 1) / turns;
      ahead[i] = {rows_of(heads, next), next.first_key + begin, end - begin,
                  static_cast<int>(heads.size * size_of(problem_.dtype))};
    }
  }

  void run_task(size_t index) {
    const Task& task = tasks_[index];
    const Head head{rows_of(problem_.k, task),
                    rows_of(problem_.v, task),
                    static_cast<int>(problem_.k.size),
                    static_cast<int>(problem_.v.size),
                    problem_.scale,
                    problem_.dtype};
    Query queries[kMostQueries];
    for (int i = 0; i < task.count; ++i) {
      queries[i] = query_of(*task.sequence, task.head, task.first + i);
    }
    if (task.partials < 0) return stages_.attend_many(head, queries, task.count);
    Ahead ahead[2] = {};
    find_ahead(index, ahead);
    stages_.attend_few(head, queries, task.count, task.first_key, task.first_key + task.keys, ahead,
                       &partials_[task.partials], task.stride);
  }

  const Attention& problem_;
  std::byte* out_;
  int64_t group_;
  const Stages& stages_ = host_stages();
  std::vector<Visible> visible_;  // of each position of the batch
  std::vector<Task> tasks_;
  std::vector<Join> joins_;
  std::vector<float> partials_;
  int64_t partial_floats_ = 0;
  int64_t products_ = 0;
};

}  // namespace

void attend(const Attention& problem, std::byte* out, int threads) {
  Attending(problem, out).run(threads);
}

}  // namespace woq::decoder
