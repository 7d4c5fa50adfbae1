// Walks down the lines of some panels of codes, and decodes them in registers.
template <bool kSubtractsZeros>
struct CodeSource {
  static constexpr int kPerWord = Codes::kPerWord;

  const std::byte* codes;
  int64_t line_bytes;
  int64_t panel_bytes;
  int64_t ahead;  // bytes from a line that is read to the one that is prefetched
  const float* zeros = nullptr;
  int64_t zeros_stride = 0;

  WOQ_INLINE CodeSource(const BTile& b, int panel, int k, int64_t ahead)
      : codes(b.codes + 4 * (panel * b.panel_stride + k / kPerWord * b.ldb)),
        line_bytes(4 * b.ldb),
        panel_bytes(4 * b.panel_stride),
        ahead(ahead) {}

  WOQ_INLINE void begin_block(const GroupTile& groups, int64_t at) {
    if constexpr (kSubtractsZeros) {
      zeros = groups.zeros + at;
      zeros_stride = groups.panel_stride;
    }
  }

  template <int kVectors>
  WOQ_INLINE void begin_step() {}

  WOQ_INLINE VU word(int v) const {
    const std::byte* line = codes + v / kPanelVectors * panel_bytes;
    if (v % kPanelVectors == 0) prefetch_to_l1(line, ahead);
    return load<VU>(line + v % kPanelVectors * kVectorBytes);
  }

  WOQ_INLINE Vector operand(VU word, int i, int v) const {
    const Vector value = Arithmetic::decode<Codes>(word, i);
    if constexpr (kSubtractsZeros) {
      const VF zero = load<VF>(zeros + vector_offset(v, zeros_stride));
      return as<Vector>(multiply_add(zero, splat(-1.0F / Codes::kFp32Unit), as<VF>(value)));
    }
    return value;
  }

  WOQ_INLINE void next_line() { codes += line_bytes; }
};
