#include "program/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/refuse.h"
#include "base/rounding.h"
#include "plan/schedule.h"
#include "program/stages.h"
#include "weight/check.h"
#include "weight/elements.h"

namespace woq::program {
namespace {

// With fewer queries to a head of keys, most lanes of a tile would be idle.
constexpr int64_t kTiledFrom = 9;
// A few queries are split over their keys into about this many tasks, whatever the threads.
constexpr int64_t kWantedTasks = 64;
// With fewer keys, reading the queries and joining the parts would take over a tenth of a task.
constexpr int64_t kLeastChunkKeys = 64;
constexpr int64_t kMaxKeys = std::numeric_limits<int32_t>::max() / 2;

thread_local Arena partials_arena(/*huge_pages=*/false);

std::string shape_of(const Heads& heads) {
  return "[" + std::to_string(heads.batch) + ", " + std::to_string(heads.heads) + ", " +
         std::to_string(heads.positions) + ", " + std::to_string(heads.size) + "]";
}

void check(const Attention& problem) {
  const Heads &q = problem.q, &k = problem.k, &v = problem.v, &mask = problem.mask;
  const Heads& out = problem.out;
  check_activation_type("q", q.dtype);
  if (k.dtype != q.dtype || v.dtype != q.dtype || out.dtype != q.dtype) {
    refuse("q, k, v and the result must have one dtype");
  }
  if (k.batch != q.batch || k.size != q.size || k.heads == 0 || q.heads == 0 ||
      q.heads % k.heads != 0 || v.batch != k.batch || v.heads != k.heads ||
      v.positions != k.positions || out.batch != q.batch || out.heads != q.heads ||
      out.positions != q.positions || out.size != v.size) {
    refuse("q, k, v and the result have shapes ", shape_of(q), ", ", shape_of(k), ", ", shape_of(v),
           " and ", shape_of(out), ", which do not fit together");
  }
  for (const int64_t size : {k.size, v.size}) {
    if (size == 0 || size % kHeadStep != 0 || size > kMaxHeadSize) {
      refuse("a head has size ", size, "; it must be a multiple of ", kHeadStep, " up to ",
             kMaxHeadSize);
    }
  }
  if (k.positions > kMaxKeys) refuse("there are ", k.positions, " keys; the most is ", kMaxKeys);
  if (problem.sinks.present() && problem.sinks.cols != q.heads) {
    refuse("there are ", problem.sinks.cols, " sinks for ", q.heads, " heads");
  }
  if (mask.data == nullptr) return;
  if (mask.dtype != DType::kUInt8) check_activation_type("mask", mask.dtype);
  const auto spans = [](int64_t size, int64_t all) { return size == 1 || size == all; };
  if (!spans(mask.batch, q.batch) || !spans(mask.heads, q.heads) ||
      !spans(mask.positions, q.positions) || mask.size != k.positions) {
    refuse("mask has shape ", shape_of(mask), "; it must broadcast to [", q.batch, ", ", q.heads,
           ", ", q.positions, ", ", k.positions, "]");
  }
}

// Takes the hidden keys off both ends of a row of bytes. The row is kept only if it has holes.
Visible visible_in_bytes(const std::byte* row, int32_t end) {
  int32_t begin = 0;
  while (end >= 8 && load_unaligned<uint64_t>(row + end - 8) == 0) end -= 8;
  while (end > 0 && row[end - 1] == std::byte{0}) --end;
  while (begin + 8 <= end && load_unaligned<uint64_t>(row + begin) == 0) begin += 8;
  while (begin < end && row[begin] == std::byte{0}) ++begin;
  return {begin, end, std::memchr(row + begin, 0, end - begin) != nullptr ? row : nullptr};
}

uint32_t least_bits(DType dtype) {
  return dtype == DType::kFloat32 ? 0xFF7FFFFF : dtype == DType::kBFloat16 ? 0xFF7F : 0xFBFF;
}

// The same for floats, by their bits. The least float hides a key only beside a zero.
template <typename Bits>
Visible visible_in_floats(const std::byte* row, int32_t keys, Bits least) {
  const auto at = [&](int32_t key) { return load_unaligned<Bits>(row + key * sizeof(Bits)); };
  const auto is_hidden = [&](int32_t key) { return at(key) == least || at(key) == least + 1U; };
  int32_t begin = 0, end = keys, zeros = 0;
  while (end > 0 && is_hidden(end - 1)) --end;
  while (begin < end && is_hidden(begin)) ++begin;
  for (int32_t key = begin; key < end; ++key) zeros += static_cast<Bits>(at(key) << 1) == 0;
  if (zeros == 0) return {0, keys, row};
  return {begin, end, zeros < end - begin ? row : nullptr};
}

// The queries of a head of keys are numbered by position, and then by their head in the group.
struct Task {
  int64_t sequence;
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
  Query query;
};

class Attending {
 public:
  Attending(const Attention& problem, int threads)
      : problem_(problem), group_(problem.q.heads / problem.k.heads), threads_(threads) {
    const int64_t queries = problem.q.positions;
    if (problem.ranges != nullptr && is_float(problem.mask.dtype)) {
      const uint32_t least = least_bits(problem.mask.dtype);
      const int64_t size = size_of(problem.mask.dtype);
      least_row_.resize(problem.k.positions * size);
      for (size_t at = 0; at < least_row_.size(); at += size)
        std::memcpy(&least_row_[at], &least, size);
    }
    visible_.resize(problem.q.batch * queries);
    const auto rows = static_cast<int64_t>(visible_.size());
    parallel_for(rows, Load{rows, rows * problem.mask.size}.threads(threads),
                 [&](int64_t i) { visible_[i] = find_visible(i / queries, i % queries); });
    for (const Visible& visible : visible_) {
      products_ += (visible.end - visible.begin) * problem.q.heads * problem.q.size;
    }
    const bool tiled = queries > 1 && queries * group_ >= kTiledFrom;
    for (int64_t sequence = 0; sequence < problem.q.batch; ++sequence) {
      for (int64_t head = 0; head < problem.k.heads; ++head) {
        tiled ? add_tiles(sequence, head) : add_chunks(sequence, head);
      }
    }
  }

  Load load() const { return {static_cast<int64_t>(tasks_.size()), products_}; }

  void run() {
    if (joins_.empty()) {
      parallel_for(load().tasks, load().threads(threads_), [&](int64_t task) { run_task(task); });
      return;
    }
    partials_ = reinterpret_cast<float*>(partials_arena.reserve(partial_floats_ * sizeof(float)));
    // In runs, so that each task fetches the keys of its thread's next.
    run_team(load().threads(threads_), threads_, [&](Teammate self) {
      const Span mine = share_of(load().tasks, self.index, self.team_size);
      for (int64_t task = mine.begin; task < mine.end; ++task) run_task(task);
    });
    const Load joining{static_cast<int64_t>(joins_.size()), partial_floats_};
    parallel_for(joining.tasks, joining.threads(threads_), [&](int64_t index) {
      const Join& join = joins_[index];
      stages_.join(partials_ + join.partials, join.count, problem_.v.size, join.query,
                   problem_.q.dtype);
    });
  }

 private:
  Visible find_visible(int64_t sequence, int64_t position) const {
    const Heads& mask = problem_.mask;
    const int64_t later = problem_.causal ? problem_.q.positions - 1 - position : 0;
    const auto end = static_cast<int32_t>(std::max<int64_t>(problem_.k.positions - later, 0));
    if (mask.data == nullptr || mask.heads > 1) return {0, end, nullptr};
    const std::byte* const row = mask.at(sequence, 0, position);
    Visible visible{};
    if (mask.dtype == DType::kUInt8) {
      visible = visible_in_bytes(row, end);
    } else if (mask.dtype == DType::kFloat32) {
      visible = visible_in_floats<uint32_t>(row, end, least_bits(mask.dtype));
    } else {
      visible = visible_in_floats<uint16_t>(row, end, least_bits(mask.dtype));
    }
    if (problem_.ranges == nullptr) return visible;
    const int32_t* range =
        problem_.ranges + 2 * ((mask.batch == 1 ? 0 : sequence) * problem_.q.positions + position);
    visible.begin = std::max(visible.begin, range[0]);
    visible.end = std::max(std::min(visible.end, range[1]), visible.begin);
    if (visible.begin < visible.end || least_row_.empty()) return visible;
    return {0, end, least_row_.data()};
  }

  Query query_of(int64_t sequence, int64_t key_head, int64_t number) const {
    const int64_t position = number / group_;
    const int64_t head = key_head * group_ + number % group_;
    Visible visible = visible_[sequence * problem_.q.positions + position];
    if (problem_.mask.heads > 1) visible.mask = problem_.mask.at(sequence, head, position);
    return {problem_.q.at(sequence, head, position), problem_.out.at(sequence, head, position),
            visible, problem_.sinks.present() ? load_float(problem_.sinks, 0, head) : -INFINITY};
  }

  // The last tile first: under a causal mask it is the longest.
  void add_tiles(int64_t sequence, int64_t head) {
    const int64_t queries = problem_.q.positions * group_;
    const int64_t size = stages_.many_queries;
    for (int64_t first = (queries - 1) / size * size; first >= 0; first -= size) {
      tasks_.push_back({sequence, head, first, static_cast<int>(std::min(size, queries - first))});
    }
  }

  // Chunks let more threads work than there are heads. They depend on the query's own keys alone.
  void add_chunks(int64_t sequence, int64_t head) {
    const int64_t floats = sizeof(Partial) / sizeof(float) + problem_.v.size;
    const int64_t wanted = ceil_div(kWantedTasks, problem_.k.heads * ceil_div(group_, kFewQueries));
    for (int64_t position = 0; position < problem_.q.positions; ++position) {
      const Visible& visible = visible_[sequence * problem_.q.positions + position];
      const int64_t all = visible.end - visible.begin;
      const int64_t keys = std::clamp<int64_t>(round_up(ceil_div(all, wanted), kHeadStep),
                                               kLeastChunkKeys, kChunkKeys);
      const int chunks = ceil_div(all, keys);
      const int64_t stride = chunks * floats;
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const int first_key = visible.begin + chunk * keys;
        for (int64_t i = 0; i < group_; i += kFewQueries) {
          tasks_.push_back({sequence, head, position * group_ + i,
                            static_cast<int>(std::min<int64_t>(kFewQueries, group_ - i)), first_key,
                            std::min<int>(keys, visible.end - first_key),
                            partial_floats_ + i * stride + chunk * floats, stride});
        }
      }
      for (int64_t i = 0; i < group_; ++i, partial_floats_ += stride) {
        joins_.push_back(
            {partial_floats_, chunks, query_of(sequence, head, position * group_ + i)});
      }
    }
  }

  static HeadRows rows_of(const Heads& heads, const Task& task) {
    return {heads.at(task.sequence, task.head, 0), heads.position_stride};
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
                  static_cast<int>(heads.size * size_of(heads.dtype))};
    }
  }

  void run_task(size_t index) {
    const Task& task = tasks_[index];
    const Head head{rows_of(problem_.k, task),
                    rows_of(problem_.v, task),
                    static_cast<int>(problem_.k.size),
                    static_cast<int>(problem_.v.size),
                    problem_.scale,
                    problem_.softcap,
                    problem_.q.dtype,
                    problem_.mask.dtype};
    Query queries[kMostQueries];
    for (int i = 0; i < task.count; ++i) {
      queries[i] = query_of(task.sequence, task.head, task.first + i);
    }
    if (task.partials < 0) return stages_.attend_many(head, queries, task.count);
    Ahead ahead[2] = {};
    find_ahead(index, ahead);
    stages_.attend_few(head, queries, task.count, task.first_key, task.first_key + task.keys, ahead,
                       partials_ + task.partials, task.stride);
  }

  const Attention& problem_;
  int64_t group_;
  int threads_;
  const Stages& stages_ = host_stages();
  std::vector<Visible> visible_;      // of each position of the batch
  std::vector<std::byte> least_row_;  // the mask of floats of a query whose range is empty
  std::vector<Task> tasks_;
  std::vector<Join> joins_;
  float* partials_ = nullptr;
  int64_t partial_floats_ = 0;
  int64_t products_ = 0;
};

}  // namespace

void attend(const Attention& problem, int threads) {
  check(problem);
  if (problem.q.positions > 0) Attending(problem, startable_threads(threads)).run();
}

Load load_of(const Attention& problem) { return Attending(problem, 1).load(); }

void append(const Heads& added, const Heads& all, int threads) {
  if (added.batch != all.batch || added.heads != all.heads || added.size != all.size ||
      added.positions > all.positions || added.dtype != all.dtype) {
    refuse(shape_of(added), " does not fit the end of a cache of ", shape_of(all));
  }
  const int64_t heads = all.batch * all.heads;
  const int64_t first = all.positions - added.positions;
  const Load load{heads, heads * added.positions * all.size};
  parallel_for(heads, load.threads(startable_threads(threads)), [&](int64_t i) {
    for (int64_t position = 0; position < added.positions; ++position) {
      std::memcpy(all.at(i / all.heads, i % all.heads, first + position),
                  added.at(i / all.heads, i % all.heads, position), all.size * size_of(all.dtype));
    }
  });
}

}  // namespace woq::program
