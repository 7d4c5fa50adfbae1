// Attention for the few queries that share a head of keys. Lanes run along the head, so keys and
// values are read in place, once, and memory sets the pace.

// Keys, or vectors of a value, at a time: with kFewQueries that is half of the registers in sums.
constexpr int kFewWidth = kLanes == 16 ? 4 : 2;

using ChunkScores = float[kFewQueries][kChunkKeys];

WOQ_INLINE void prefetch_row(const Ahead& ahead, int i) {
  if (i >= ahead.count) return;
  const std::byte* row = row_at(ahead.rows, ahead.begin + i);
  for (int at = 0; at < ahead.bytes; at += kLineBytes) prefetch_to_l2(row, at);
}

// Lanes beyond `end` repeat the last key.
template <typename T, typename Operands, int kQueries>
WOQ_INLINE void score_chunk(const Head& head, const Query* queries, int begin, int end,
                            const Ahead ahead, ChunkScores& scores) {
  const int vectors = head.key_size / (Operands::kValues * kLanes);
  VU q[kMaxHeadSize / kLanes][kQueries];
  for (int v = 0; v < vectors; ++v) {
    for (int r = 0; r < kQueries; ++r) q[v][r] = Operands::read(queries[r].values, v * kLanes);
  }
  for (int first = begin; first < end; first += kLanes) {
    VF products[kQueries][kLanes];
    for (int j = 0; j < kLanes; j += kFewWidth) {
      const std::byte* keys[kFewWidth];
      WOQ_UNROLL
      for (int w = 0; w < kFewWidth; ++w) {
        keys[w] = row_at(head.keys, smaller(first + j + w, end - 1));
        prefetch_row(ahead, first - begin + j + w);
      }
      VF sums[kFewWidth][kQueries] = {};
      for (int v = 0; v < vectors; ++v) {
        WOQ_UNROLL
        for (int w = 0; w < kFewWidth; ++w) {
          const VU key = Operands::read(keys[w], v * kLanes);
          WOQ_UNROLL
          for (int r = 0; r < kQueries; ++r) {
            sums[w][r] = Operands::add_product(sums[w][r], key, q[v][r]);
          }
        }
      }
      WOQ_UNROLL
      for (int i = 0; i < kFewWidth * kQueries; ++i) {
        products[i % kQueries][j + i / kQueries] = sums[i / kQueries][i % kQueries];
      }
    }
    for (int r = 0; r < kQueries; ++r) {
      store(scores[r] + (first - begin), score_of(head, sums_of_lanes(products[r])));
    }
  }
}

// Turns the scores of `count` keys into weights, of which the largest is 1.
WOQ_INLINE Partial weigh(float* scores, int count) {
  for (int j = count; j % kLanes != 0; ++j) scores[j] = kMinusInfinity;
  VF highest = splat(-__FLT_MAX__);
  for (int j = 0; j < count; j += kLanes) highest = larger(highest, load<VF>(scores + j));
  float largest = highest[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = larger<float>(largest, highest[lane]);
  VF total{};
  for (int j = 0; j < count; j += kLanes) {
    const VF weights = power_of_two(load<VF>(scores + j) - largest);
    store(scores + j, weights);
    total += weights;
  }
  return {largest, sum_lanes(total)};
}

// The weighted sums of kVectors of each value, from element `first`.
template <typename T, int kQueries, int kVectors>
WOQ_INLINE void mix_chunk(const Head& head, const ChunkScores& weights, int begin, int end,
                          const Ahead ahead, int first, float* out, int64_t stride) {
  VF sums[kVectors][kQueries] = {};
  for (int j = begin; j < end; ++j) {
    prefetch_row(ahead, j - begin);
    const std::byte* row = row_at(head.values, j);
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const VF value = T::read(row, first + v * kLanes);
      WOQ_UNROLL
      for (int r = 0; r < kQueries; ++r) {
        sums[v][r] = multiply_add(splat(weights[r][j - begin]), value, sums[v][r]);
      }
    }
  }
  WOQ_UNROLL
  for (int i = 0; i < kVectors * kQueries; ++i) {
    store(out + i % kQueries * stride + first + i / kQueries * kLanes,
          sums[i / kQueries][i % kQueries]);
  }
}

constexpr int kPartialFloats = sizeof(Partial) / sizeof(float);

template <typename T, typename Operands, int kQueries>
void attend_chunk(const Head& head, const Query* queries, int begin, int end,
                  const Ahead (&ahead)[2], float* partials, int64_t stride) {
  alignas(kLineBytes) ChunkScores scores;
  score_chunk<T, Operands, kQueries>(head, queries, begin, end, ahead[0], scores);
  for (int r = 0; r < kQueries; ++r) {
    const std::byte* mask = queries[r].visible.mask;
    for (int j = begin; mask != nullptr && j < end; ++j) {
      scores[r][j - begin] = masked(scores[r][j - begin], mask, j, head.mask_dtype);
    }
    store(partials + r * stride, weigh(scores[r], end - begin));
  }
  float* sums = partials + kPartialFloats;
  int first = 0;
  for (; first + kFewWidth * kLanes <= head.value_size; first += kFewWidth * kLanes) {
    mix_chunk<T, kQueries, kFewWidth>(head, scores, begin, end, first == 0 ? ahead[1] : Ahead{},
                                      first, sums, stride);
  }
  for (; first < head.value_size; first += kLanes) {
    mix_chunk<T, kQueries, 1>(head, scores, begin, end, first == 0 ? ahead[1] : Ahead{}, first,
                              sums, stride);
  }
}

void attend_few(const Head& head, const Query* queries, int count, int begin, int end,
                const Ahead (&ahead)[2], float* partials, int64_t stride) {
  with_operands(head, [&](auto type, auto operands) {
    with_count<kFewQueries>(count, [&](auto rows) {
      attend_chunk<decltype(type), decltype(operands), decltype(rows)::value>(
          head, queries, begin, end, ahead, partials, stride);
    });
  });
}

// A query that sees no key gives zeros.
WOQ_INLINE VF normalized(VF sums, VF total) { return total == 0.0F ? VF{} : sums / total; }

void join(const float* partials, int count, int value_size, const Query& query, DType dtype) {
  const int64_t stride = kPartialFloats + value_size;
  float largest = larger(query.sink * kLog2E, -__FLT_MAX__);
  for (int i = 0; i < count; ++i) {
    largest = larger(largest, load<Partial>(partials + i * stride).largest);
  }
  VF sums[kMaxHeadSize / kLanes];
  for (int v = 0; v < value_size / kLanes; ++v) sums[v] = VF{};
  VF total = power_of_two(splat(query.sink * kLog2E - largest));
  for (const float* at = partials; at != partials + count * stride; at += stride) {
    const auto partial = load<Partial>(at);
    const VF weight = power_of_two(splat(partial.largest - largest));
    total += weight * partial.total;
    for (int v = 0; v < value_size / kLanes; ++v) {
      sums[v] = multiply_add(weight, load<VF>(at + kPartialFloats + v * kLanes), sums[v]);
    }
  }
  with_type(dtype, [&](auto type) {
    for (int v = 0; v < value_size / kLanes; ++v) {
      type.write(query.out, v * kLanes, normalized(sums[v], total));
    }
  });
}
