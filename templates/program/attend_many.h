// Attention for a tile of queries, a run of keys at a time, with a running softmax. Each lane is
// a query, so that the softmax needs no sum across lanes and both products are one loop.

// 4 x 4 sums + 4 + 1 of 32 registers, or 4 x 3 + 3 + 1 of 16.
constexpr int kManyVectors = kLanes == 16 ? 4 : 3;
constexpr int kManyQueries = kManyVectors * kLanes;
constexpr int kManyRows = 4;
constexpr int kRunKeys = 64;
static_assert(kManyQueries <= kMostQueries);

template <typename T, typename Operands, int kVectors>
class QueryTile {
 public:
  QueryTile(const Head& head, const Query* queries, int count)
      : head_(head), queries_(queries), count_(count), depth_(head.key_size / Operands::kValues) {
    for (int v = 0; v < kVectors; ++v) {
      read_queries(v);
      VF sinks{};
      for (int lane = 0; lane < kLanes; ++lane) sinks[lane] = query_at(v, lane).sink * kLog2E;
      largest_[v] = larger(sinks, splat(-__FLT_MAX__));
      total_[v] = power_of_two(sinks - largest_[v]);
      for (int d = 0; d < head.value_size; ++d) sums_[d][v] = VF{};
    }
  }

  void attend() {
    int begin = __INT_MAX__, end = 0;          // some query sees these keys,
    int all_begin = 0, all_end = __INT_MAX__;  // and all see these
    for (int i = 0; i < count_; ++i) {
      const Visible& visible = queries_[i].visible;
      all_begin = larger(all_begin, visible.begin);
      all_end = smaller(all_end, visible.mask != nullptr ? 0 : visible.end);
      if (visible.begin >= visible.end) continue;
      begin = smaller(begin, visible.begin);
      end = larger(end, visible.end);
    }
    for (int first = begin; first < end; first += kRunKeys) {
      const int keys = smaller(kRunKeys, (end - first + kManyRows - 1) / kManyRows * kManyRows);
      read_run(first, keys, end - 1);
      score(keys);
      if (first < all_begin || first + keys > all_end) hide(first, keys);
      weigh(keys);
      mix(keys);
    }
    for (int v = 0; v < kVectors; ++v) write_results(v);
  }

 private:
  using Lanes = VF[kVectors];

  // Lanes beyond the last query repeat it.
  const Query& query_at(int v, int lane) const {
    return queries_[smaller(v * kLanes + lane, count_ - 1)];
  }

  void read_queries(int v) {
    for (int d = 0; d < depth_; d += kLanes) {
      VF square[kLanes];
      WOQ_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = as<VF>(Operands::read(query_at(v, i).values, d));
      transpose_lanes(square);
      WOQ_UNROLL
      for (int i = 0; i < kLanes; ++i) q_[d + i][v] = square[i];
    }
  }

  void write_results(int v) const {
    const int count = smaller(kLanes, count_ - v * kLanes);
    for (int d = 0; d < head_.value_size; d += kLanes) {
      VF square[kLanes];
      WOQ_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = normalized(sums_[d + i][v], total_[v]);
      transpose_lanes(square);
      for (int i = 0; i < count; ++i) T::write(query_at(v, i).out, d, square[i]);
    }
  }

  // With pairs, a lane of keys holds two values of one key, and a lane of values one each of two.
  void read_run(int first, int keys, int last) {
    for (int j = 0; j < keys; ++j) {
      const std::byte* row = row_at(head_.keys, smaller(first + j, last));
      for (int d = 0; d < depth_; d += kLanes)
        store(keys_ + j * depth_ + d, Operands::read(row, d));
    }
    for (int j = 0; j < keys; j += Operands::kValues) {
      const std::byte* row = row_at(head_.values, smaller(first + j, last));
      const std::byte* next = row_at(head_.values, smaller(first + j + 1, last));
      uint32_t* to = values_ + j / Operands::kValues * head_.value_size;
      for (int d = 0; d < head_.value_size; d += kLanes) {
        const auto value = as<VU>(T::read(row, d));
        store(to + d, Operands::kValues == 1 ? value : value >> 16 | as<VU>(T::read(next, d)));
      }
    }
  }

  // sums[i] += the sum over k of a[i * row_step + k * depth_step] * b[k]
  static WOQ_INLINE void multiply(const uint32_t* a, int64_t row_step, int64_t depth_step,
                                  const Lanes* b, int depth, Lanes (&sums)[kManyRows]) {
    for (int k = 0; k < depth; ++k, a += depth_step) {
      WOQ_UNROLL
      for (int i = 0; i < kManyRows; ++i) {
        const VU scalar = splat(a[i * row_step]);
        WOQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = Operands::add_product(sums[i][v], scalar, as<VU>(b[k][v]));
        }
      }
    }
  }

  void score(int keys) {
    const float scale = head_.softcap == 0 ? head_.scale * kLog2E : 1;
    for (int j = 0; j < keys; j += kManyRows) {
      Lanes sums[kManyRows] = {};
      multiply(keys_ + j * depth_, depth_, 1, q_, depth_, sums);
      WOQ_UNROLL
      for (int i = 0; i < kManyRows * kVectors; ++i) {
        scores_[j + i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors] * scale;
      }
    }
    for (int j = 0; head_.softcap != 0 && j < keys; ++j) {
      for (VF& scores : scores_[j]) scores = score_of(head_, scores);
    }
  }

  void hide(int first, int keys) {
    for (int v = 0; v < kVectors; ++v) {
      VI begin{}, end{};
      for (int lane = 0; lane < kLanes; ++lane) {
        const Visible& visible = query_at(v, lane).visible;
        begin[lane] = visible.begin - first;
        end[lane] = visible.end - first;
        if (visible.mask == nullptr) continue;
        for (int j = 0; j < smaller(keys, visible.end - first); ++j) {
          scores_[j][v][lane] =
              masked(scores_[j][v][lane], visible.mask, first + j, head_.mask_dtype);
        }
      }
      for (int j = 0; j < keys; ++j) {
        const VF before_end = end > j ? scores_[j][v] : splat(kMinusInfinity);
        scores_[j][v] = begin <= j ? before_end : splat(kMinusInfinity);
      }
    }
  }

  // Scores become weights in place. `fade_` is what the weights of earlier runs shrink by.
  void weigh(int keys) {
    Lanes largest;
    Lanes total = {};
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) largest[v] = largest_[v];
    for (int j = 0; j < keys; ++j) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) largest[v] = larger(largest[v], scores_[j][v]);
    }
    for (int j = 0; j < keys; j += Operands::kValues) {
      WOQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const VF weight = power_of_two(scores_[j][v] - largest[v]);
        if constexpr (Operands::kValues == 1) {
          total[v] += weight;
          scores_[j][v] = weight;
        } else {
          const VF next = power_of_two(scores_[j + 1][v] - largest[v]);
          total[v] += weight + next;  // which keeps a NaN, should the rounding lose one
          scores_[j / 2][v] =
              as<VF>((as<VU>(weight) + 0x8000U) >> 16 | ((as<VU>(next) + 0x8000U) & 0xFFFF0000U));
        }
      }
    }
    WOQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      fade_[v] = power_of_two(largest_[v] - largest[v]);
      total_[v] = multiply_add(total_[v], fade_[v], total[v]);
      largest_[v] = largest[v];
    }
  }

  void mix(int keys) {
    for (int d = 0; d < head_.value_size; d += kManyRows) {
      Lanes sums[kManyRows] = {};
      multiply(values_ + d, 1, head_.value_size, scores_, keys / Operands::kValues, sums);
      WOQ_UNROLL
      for (int i = 0; i < kManyRows * kVectors; ++i) {
        VF& sum = sums_[d + i / kVectors][i % kVectors];
        sum = multiply_add(sum, fade_[i % kVectors], sums[i / kVectors][i % kVectors]);
      }
    }
  }

  const Head& head_;
  const Query* queries_;
  int count_;
  int depth_;  // lanes that a key takes
  Lanes largest_, total_, fade_;
  Lanes scores_[kRunKeys];
  Lanes q_[kMaxHeadSize / Operands::kValues];
  Lanes sums_[kMaxHeadSize];
  uint32_t keys_[kRunKeys * kMaxHeadSize / Operands::kValues];
  uint32_t values_[kRunKeys * kMaxHeadSize / Operands::kValues];
};

// Not inlined, so that the stack holds one tile and not one of each kind.
template <typename Tile>
__attribute__((noinline)) void attend_tile(const Head& head, const Query* queries, int count) {
  Tile(head, queries, count).attend();
}

void attend_many(const Head& head, const Query* queries, int count) {
  with_operands(head, [&](auto type, auto operands) {
    with_count<kManyVectors>((count + kLanes - 1) / kLanes, [&](auto vectors) {
      attend_tile<QueryTile<decltype(type), decltype(operands), decltype(vectors)::value>>(
          head, queries, count);
    });
  });
}
