// Walks down the lines of some panels of codes, and decodes them in registers. With kDense, ldb is
// kPanel, as in a packed weight, and lines are at constant offsets.
template <bool kSubtractsZeros, bool kDense>
struct CodeSource {
  using Word = Codes::Word;
  static constexpr int kPerWord = Codes::kPerWord;
  static constexpr bool kDecodes = true;
  static constexpr bool kPlain = false;
  static constexpr bool kOffsets = false;

  StepCursor<Codes> cursor;
  int64_t line_bytes;
  int64_t panel_bytes;
  int64_t ahead;
  const float* zeros = nullptr;
  int64_t zeros_stride = 0;

  WOQ_INLINE CodeSource(const Product& p, int panel, int k)
      : cursor(p.b.codes + 4 * p.b.panel_stride * panel, 4 * p.b.ldb, k),
        line_bytes(4 * p.b.ldb),
        panel_bytes(4 * p.b.panel_stride),
        ahead(p.ahead) {}

  template <int kRows>
  static WOQ_INLINE void prefetch_rows(const Rows<kRows>& /*a*/) {}  // few rows stay in L1

  WOQ_INLINE void begin_strip(const GroupTile& groups, int64_t at, CTile /*c*/ = {}) {
    if constexpr (kSubtractsZeros) {
      zeros = groups.zeros + at;
      zeros_stride = groups.panel_stride;
    }
  }

  template <int kPanels>
  struct Step {
    Rows<kPanels> panels;
    int64_t line_bytes;
    int64_t ahead;
    int step;

    WOQ_INLINE Word peek(int word, int v) const {
      return Codes::load_word(panels.at[v / kPanelVectors] + v % kPanelVectors * kVectorBytes,
                              line_bytes, step, word);
    }

    // The same, and asks for a later line.
    WOQ_INLINE Word word(int word, int v) const {
      if (v % kPanelVectors == 0) {
        Codes::prefetch_word(panels.at[v / kPanelVectors], line_bytes, step, word, ahead);
      }
      return peek(word, v);
    }
  };

  template <int kPanels>
  WOQ_INLINE Step<kPanels> next_step() {
    const int64_t line = kDense ? kLineBytes : line_bytes;
    Step<kPanels> step{
        {cursor.unit, panel_bytes}, line, ahead, Codes::kStepsInUnit > 1 ? cursor.step : 0};
    cursor.advance(line);
    return step;
  }

  WOQ_INLINE Vector operand(Word word, int i, int v) const {
    const Vector value = Arithmetic::decode<Codes>(word, i);
    if constexpr (kSubtractsZeros) {
      const VF zero = load<VF>(zeros + vector_offset(v, zeros_stride));
      return as<Vector>(multiply_add(zero, splat(-1.0F / Codes::kFp32Unit), as<VF>(value)));
    }
    return value;
  }
};
