// Walks down the lines of some panels of codes, and decodes them in registers. With kDense, ldb is
// kPanel, as in a packed weight, and lines are at constant offsets.
template <bool kSubtractsZeros, bool kDense>
struct CodeSource {
  static constexpr int kPerWord = Codes::kPerWord;

  const std::byte* codes;
  int64_t line_bytes;
  int64_t panel_bytes;
  const float* zeros = nullptr;
  int64_t zeros_stride = 0;

  WOQ_INLINE CodeSource(const BTile& b, int panel, int k)
      : codes(b.codes + 4 * (panel * b.panel_stride + k / kPerWord * b.ldb)),
        line_bytes(4 * b.ldb),
        panel_bytes(4 * b.panel_stride) {}

  WOQ_INLINE void begin_block(const GroupTile& groups, int64_t at) {
    if constexpr (kSubtractsZeros) {
      zeros = groups.zeros + at;
      zeros_stride = groups.panel_stride;
    }
  }

  template <int kPanels>
  struct Step {
    Rows<kPanels> panels;
    int64_t line_bytes;

    WOQ_INLINE VU word(int line, int v) const {
      const std::byte* words = panels.at[v / kPanelVectors] + line * line_bytes;
      if (v % kPanelVectors == 0) {
        // Several streams keep the hardware's L2 prefetcher busy; a lone one needs help from afar.
        kPanels > 2 ? prefetch_to_l1(words, 512) : prefetch_to_l2(words, 2048);
      }
      return load<VU>(words + v % kPanelVectors * kVectorBytes);
    }
  };

  template <int kPanels>
  WOQ_INLINE Step<kPanels> next_step() {
    const int64_t line = kDense ? kLineBytes : line_bytes;
    const std::byte* const first = codes;
    codes += kStep / kPerWord * line;
    return {{first, panel_bytes}, line};
  }

  WOQ_INLINE Vector operand(VU word, int i, int v) const {
    const Vector value = Arithmetic::decode<Codes>(word, i);
    if constexpr (kSubtractsZeros) {
      const VF zero = load<VF>(zeros + vector_offset(v, zeros_stride));
      return as<Vector>(multiply_add(zero, splat(-1.0F / Codes::kFp32Unit), as<VF>(value)));
    }
    return value;
  }
};
