#include "program/loop.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/rounding.h"
#include "plan/schedule.h"
#include "runtime/prefetch.h"
#include "weight/elements.h"

namespace woq::program {
namespace {

// A loop that needs more, as one over a long prompt's heads does, gives its memory back.
constexpr int64_t kMostKeptBytes = int64_t{16} << 20;
thread_local Arena local_arena(/*huge_pages=*/true);

// A page apart, one thread's hardware prefetches do not take another's lines.
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kOperationsInARun = int64_t{1} << 18;
constexpr int64_t kShortColumnBytes = 16;

// Integers do not pass through floats, and a copy within a type keeps its bits.
bool compute_exactly(const Elements& e) {
  const Strided &out = e.out, &a = e.operands[0], &b = e.operands[1];
  const auto at = [](const Strided& m, int64_t row, int64_t col) {
    return m.data + row * m.row_stride + col * m.col_stride;
  };
  if (e.operation == Operation::add_integers) {
    for (int64_t i = 0; i < e.rows * e.cols; ++i) {
      const int64_t row = i / e.cols, col = i % e.cols;
      const uint64_t sum =
          load_unaligned<uint64_t>(at(a, row, col)) + load_unaligned<uint64_t>(at(b, row, col));
      std::memcpy(at(out, row, col), &sum, sizeof(sum));
    }
    return true;
  }
  if (e.operation != Operation::copy || a.dtype != out.dtype) return false;
  const int64_t size = size_of(a.dtype);
  // A short column that is dense on both sides, such as a convolution's window, moves at once.
  if (e.rows * size == kShortColumnBytes && a.row_stride == size && out.row_stride == size) {
    for (int64_t col = 0; col < e.cols; ++col) {
      std::memmove(at(out, 0, col), at(a, 0, col), kShortColumnBytes);
    }
    return true;
  }
  // Vectors are faster at filling and at transposing, and they keep fp32's bits too.
  if (a.dtype == DType::kFloat32 && (a.col_stride != size || out.col_stride != size)) return false;
  for (int64_t row = 0; row < e.rows; ++row) {
    if (a.col_stride == size && out.col_stride == size) {
      std::memmove(at(out, row, 0), at(a, row, 0), e.cols * size);
    } else {
      copy_elements(at(a, row, 0), a.col_stride / size, at(out, row, 0), out.col_stride / size,
                    e.cols, size);
    }
  }
  return true;
}

// A recurrence's state has left the caches since the last token, and a prompt never fit them. So
// the next chunk of the largest operand is fetched meanwhile, a share before each instruction.
class NextChunk {
 public:
  NextChunk(const LoopStep& loop, const int64_t* arguments) {
    for (const Instruction& one : loop.instructions) {
      const Operand& operand = one.operands[0];
      if (operand.place != Place::kArgument || one.part_dimension < 0) continue;
      const int64_t bytes = loop.chunk * operand.strides[one.part_dimension];
      if (bytes <= bytes_ || bytes > kMostBytes) continue;
      first_ = address_of(operand, arguments);
      bytes_ = bytes;
      share_ = round_up(bytes / static_cast<int64_t>(loop.instructions.size()), kernel::kLineBytes);
    }
  }

  void fetch(int64_t task, int64_t instruction) const {
    prefetch_bytes</*kToL1=*/false>(first_, task * bytes_ + instruction * share_, share_);
  }

 private:
  static constexpr int64_t kMostBytes = int64_t{128} << 10;  // a quarter of the smallest L2

  const std::byte* first_ = nullptr;
  int64_t bytes_ = 0;
  int64_t share_ = 0;
};

// One thread's run of a loop's parts.
class Chunk {
 public:
  Chunk(Span parts, const int64_t* arguments, std::byte* local, const Stages& stages)
      : parts_(parts), arguments_(arguments), local_(local), stages_(stages) {}

  void run(const Instruction& instruction) const {
    const int rank = instruction.out.rank;
    int64_t sizes[kMaxRank];
    std::copy_n(instruction.out.sizes, kMaxRank, sizes);
    if (instruction.part_dimension >= 0) sizes[instruction.part_dimension] = parts_.size();
    Elements elements{instruction.operation,
                      instruction.operand_count,
                      sizes[rank - 2],
                      sizes[rank - 1],
                      first_matrix(instruction.out, instruction),
                      {},
                      instruction.operands[0].sizes[rank - 1]};
    for (int i = 0; i < instruction.operand_count; ++i) {
      elements.operands[i] = first_matrix(instruction.operands[i], instruction);
    }
    run_from(0, instruction, sizes, elements);
  }

 private:
  Strided first_matrix(const Operand& operand, const Instruction& instruction) const {
    const int rank = instruction.out.rank;
    std::byte* data = nullptr;
    if (operand.place == Place::kLocal) {
      data = local_ + operand.offset;
    } else if (operand.place == Place::kConstant) {
      data = constant_of(operand);
    } else {
      const int dimension = instruction.part_dimension;
      data = address_of(operand, arguments_) +
             (dimension >= 0 ? parts_.begin * operand.strides[dimension] : 0);
    }
    return {data, operand.strides[rank - 2], operand.strides[rank - 1], operand.dtype};
  }

  void run_from(int dimension, const Instruction& instruction, const int64_t* sizes,
                const Elements& first) const {
    if (dimension + 2 == instruction.out.rank) {
      if (!compute_exactly(first)) stages_.compute(first);
      return;
    }
    Elements elements = first;
    for (int64_t index = 0; index < sizes[dimension]; ++index) {
      if (index > 0) {
        elements.out.data += instruction.out.strides[dimension];
        for (int i = 0; i < instruction.operand_count; ++i) {
          elements.operands[i].data += instruction.operands[i].strides[dimension];
        }
      }
      run_from(dimension + 1, instruction, sizes, elements);
    }
  }

  Span parts_;
  const int64_t* arguments_;
  std::byte* local_;
  const Stages& stages_;
};

}  // namespace

Load load_of(const LoopStep& loop) { return {ceil_div(loop.parts, loop.chunk), loop.operations}; }

void run_loop(const LoopStep& loop, const int64_t* arguments, const Stages& stages, int threads) {
  const Load load = load_of(loop);
  const int used = load.threads(threads);
  const int64_t local_bytes = round_up(loop.local_bytes, kPageBytes) + kPageBytes;
  Arena passing(/*huge_pages=*/true);
  const int64_t bytes = used * local_bytes;
  std::byte* const locals = (bytes > kMostKeptBytes ? passing : local_arena).reserve(bytes);
  // Short tasks go in fixed runs, so that a thread finds its part of the last loop's results in its
  // own cache. Long ones go to whichever thread is free, since cores differ in speed.
  const int64_t runs = std::clamp<int64_t>(load.operations / kOperationsInARun, used,
                                           std::max<int64_t>(load.tasks, used));
  const NextChunk next(loop, arguments);
  std::atomic<int64_t> taken{0};
  run_team(used, threads, [&](Teammate self) {
    const int64_t count = runs > used ? runs : self.team_size;
    for (int64_t run = self.index; run < count; run = self.team_size + taken++) {
      const Span mine = share_of(load.tasks, run, count);
      for (int64_t task = mine.begin; task < mine.end; ++task) {
        const Span parts{task * loop.chunk, std::min((task + 1) * loop.chunk, loop.parts)};
        const Chunk chunk(parts, arguments, locals + self.index * local_bytes, stages);
        int64_t done = 0;
        for (const Instruction& instruction : loop.instructions) {
          if (task + 1 < mine.end) next.fetch(task + 1, done++);
          chunk.run(instruction);
        }
      }
    }
  });
}

}  // namespace woq::program
