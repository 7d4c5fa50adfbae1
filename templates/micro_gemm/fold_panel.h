// A FoldPanel, with the format's GroupFold.
bool fold_panel(const Product& p, int panel, int k, std::byte* first_out, float* units,
                int32_t* ceilings) {
  constexpr int kOperands = Codes::kPerWord / 2;
  const GroupTile groups = p.b.groups;
  const int depth = smaller(kFoldedStrip, p.depth - k);
  const int span = 1 << groups.shift;
  VI left{};
  WOQ_NO_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    CodeSource<false, false> source(p, panel, k);
    source.cursor.unit += v * kVectorBytes;
    auto scan = source;
    const int64_t first_at = group_index(groups, panel, k) + v * kLanes;
    const VI ceiling = load<VI>(ceilings + v * kLanes);
    VI tops[kFoldedStrip / kStep];
    VI top{};
    int count = 0;
    for (int at = 0; at < depth; at += span, ++count) {
      GroupFold group(groups, first_at + count * groups.span_stride);
      const VI own = group.top(scan, smaller(span, depth - at));
      tops[count] = own & (own <= ceiling);
      top = larger(top, tops[count]);
    }
    const VI floor = larger(as<VI>(as<VF>(top) * (1 / kFoldedRange)), splat(1));
    const VF unit = unit_for(top);
    // The inverse of a tiny unit would overflow.
    const VF lift = unit < 1.0F ? splat(0x1p32F) : splat(1.0F);
    const VF inverse = float{1 << kFractionBits} / (unit * lift);
    store(units + v * kLanes, unit);

    VI below{};
    std::byte* out = first_out + v * kVectorBytes;
    for (int g = 0; g < count; ++g) {
      const VI taken = tops[g] >= floor;
      below = larger(below, tops[g] & ~taken);
      GroupFold group(groups, first_at + g * groups.span_stride);
      group.prepare([&](VF value) { return as<VF>(as<VI>(value * lift * inverse) & taken); });
      for (int rest = smaller(span, depth - g * span); rest > 0; rest -= kStep) {
        auto step = source.next_step<1>();
        WOQ_UNROLL
        for (int line = 0; line < kStep / Codes::kPerWord; ++line) {
          auto word = step.peek(line, 0);
          WOQ_UNROLL
          for (int i = 0; i < kOperands; i += Arithmetic::kPerLane / 2, out += kBufferRowBytes) {
            if constexpr (kFractionBits == 0) {
              store(out, group(word, i));
            } else {
              const VU16 low = group(word, i) >> kFractionBits;
              store(out, (kSignedBytes ? low & 0xFF : low) |
                             ((group(word, i + 1) << (8 - kFractionBits)) & 0xFF00));
            }
          }
        }
      }
    }
    store(ceilings + v * kLanes, below);
    left |= below;
  }
  return largest_lane(left) > 0;
}

void multiply_folded(const Product& p) { multiply_folded_with(p, Codes::kBits, fold_panel); }
