// The outer reduction: sums partial results across parts, in order. reduce_unroll.h has its shape.

// Whole steps of every width.
constexpr int64_t kReduceStep = 4 * kLanes;
// Between passes, the sums of this many values wait in L1.
constexpr int64_t kReduceBlock = 2048;
// Bytes. The hardware's prefetcher starts anew at each page of each part.
constexpr int64_t kReduceAhead = 512;

// From here the parts alone pass through the caches, so the result could not stay there. Writing it
// past them spares reading each line first. Short blocks keep reads and writes going together.
constexpr int64_t kStreamedFrom = int64_t{1} << 19;
constexpr int64_t kStreamedBlock = 256;

#ifdef __AVX2__
constexpr bool kCanStream = true;

// Whole, aligned lines.
WOQ_INLINE void stream_lines(const std::byte* from, int64_t bytes, std::byte* to) {
  using Half = float __attribute__((vector_size(kLineBytes / 2)));
  for (int64_t at = 0; at < bytes; at += sizeof(Half)) {
    asm volatile("vmovntps %1, (%0)" : : "r"(to + at), "x"(load<Half>(from + at)) : "memory");
  }
}

WOQ_INLINE void end_streaming() { asm volatile("sfence" : : : "memory"); }
#else
constexpr bool kCanStream = false;
WOQ_INLINE void stream_lines(const std::byte* /*from*/, int64_t /*bytes*/, std::byte* /*to*/) {}
WOQ_INLINE void end_streaming() {}
#endif

struct ReducePass {
  const float* carried;  // the sums of earlier passes, or null
  const float* const* parts;
  const float* weights;
  int64_t first;
  int64_t count;  // a multiple of kReduceStep
  std::byte* out;
};

template <int kUnroll, bool kWeighted, DType kType>
void reduce_pass(const ReducePass& pass) {
  constexpr int kWidth = reduction_width(kRegisters, kWeighted ? kUnroll : 0);
  // Copies, since a store to bytes could change the originals for all that the compiler knows.
  const auto [carried, all_parts, all_weights, first, count, out] = pass;
  const float* parts[kUnroll];
  VF weights[kUnroll] = {};
  WOQ_UNROLL
  for (int j = 0; j < kUnroll; ++j) {
    parts[j] = all_parts[j] + first;
    if constexpr (kWeighted) weights[j] = splat(all_weights[j]);
  }
  for (int64_t i = 0; i < count; i += kWidth * kLanes) {
    VF sums[kWidth];
    WOQ_UNROLL
    for (int j = 0; j < kUnroll; ++j) {
      WOQ_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        const float* from = parts[j] + i + v * kLanes;
        if (v % kPanelVectors == 0) prefetch_to_l1(as<const std::byte*>(from), kReduceAhead);
        const VF term = kWeighted ? load<VF>(from) * weights[j] : load<VF>(from);
        sums[v] = j > 0                ? sums[v] + term
                  : carried != nullptr ? load<VF>(carried + i + v * kLanes) + term
                                       : term;
      }
    }
    WOQ_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      store_rounded<kType>(out + (i + v * kLanes) * kSizeOf<kType>, sums[v]);
    }
  }
}

template <DType kType, int kUnroll = kMaxUnroll>
void reduce_pass_of(int parts, const ReducePass& pass) {
  if constexpr (kUnroll > 1) {
    if (parts < kUnroll) return reduce_pass_of<kType, kUnroll - 1>(parts, pass);
  }
  pass.weights != nullptr ? reduce_pass<kUnroll, true, kType>(pass)
                          : reduce_pass<kUnroll, false, kType>(pass);
}

template <DType kType>
void reduce_as(const float* const* parts, const float* weights, int32_t extent, int64_t count,
               void* out) {
  auto* to = static_cast<std::byte*>(out);
  const int unroll = reduction_unroll(extent);
  const int64_t whole = count / kReduceStep * kReduceStep;
  const bool streams = kCanStream && count >= kStreamedFrom && as<uintptr_t>(to) % kLineBytes == 0;
  const int64_t block = unroll < extent ? kReduceBlock : streams ? kStreamedBlock : whole;
  alignas(kLineBytes) float carried[kReduceBlock];
  for (int64_t i = 0; i < whole; i += block) {
    ReducePass pass{
        nullptr, parts, weights, i, smaller(block, whole - i), as<std::byte*>(+carried)};
    int left = extent;
    for (; left > unroll; left -= unroll) {
      reduce_pass_of<DType::kFloat32>(unroll, pass);
      pass.carried = carried;
      pass.parts += unroll;
      if (weights != nullptr) pass.weights += unroll;
    }
    // Rounding within `carried` is safe: a step writes no further than it has read.
    if (!streams) pass.out = to + i * kSizeOf<kType>;
    reduce_pass_of<kType>(left, pass);
    if (streams) stream_lines(pass.out, pass.count * kSizeOf<kType>, to + i * kSizeOf<kType>);
  }
  if (streams) end_streaming();

  // What is left goes a vector at a time, and then a value at a time.
  const auto sum_of = [&](auto read) {
    const auto term = [&](int j) { return weights != nullptr ? read(j) * weights[j] : read(j); };
    VF sum = term(0);
    for (int j = 1; j < extent; ++j) sum += term(j);
    return sum;
  };
  int64_t i = whole;
  for (; i + kLanes <= count; i += kLanes) {
    const VF sum = sum_of([&](int j) { return load<VF>(parts[j] + i); });
    store_rounded<kType>(to + i * kSizeOf<kType>, sum);
  }
  for (; i < count; ++i) {
    const VF sum = sum_of([&](int j) { return splat(parts[j][i]); });
    store_first_rounded<kType>(to + i * kSizeOf<kType>, sum, 1);
  }
}

void reduce(const float* const* parts, const float* weights, int32_t extent, int64_t count,
            void* out, DType dtype) {
  const auto typed = dtype == DType::kFloat32    ? reduce_as<DType::kFloat32>
                     : dtype == DType::kBFloat16 ? reduce_as<DType::kBFloat16>
                                                 : reduce_as<DType::kFloat16>;
  typed(parts, weights, extent, count, out);
}
