// The packers of codes that change their place within a row. They read bytes that pack_rows has
// already transposed, so the columns of a panel are lanes, and all take the same steps.

// The four bytes from byte `at` on, of each column of vector v.
WOQ_INLINE VU load_bytes(const std::byte* lines, int64_t at, int v) {
  const std::byte* from = lines + (at >> 2) * kLineBytes + v * kVectorBytes;
  const int shift = 8 * static_cast<int>(at & 3);
  if (shift == 0) return load<VU>(from);
  return load<VU>(from) >> shift | load<VU>(from + kLineBytes) << (32 - shift);
}

// Eight consecutive codes of each column: the first four, a byte each, and the last four.
struct Octets {
  VU low;
  VU high;
};

WOQ_INLINE VU spread_quad(VU dense, int width) {
  const uint32_t mask = (1U << width) - 1;
  const VU pairs = (dense & 0xFFFFU) | (dense << (16 - 2 * width) & 0xFFFF0000U);
  return (pairs & mask * 0x10001U) | (pairs << (8 - width) & mask * 0x1000100U);
}

WOQ_INLINE Octets load_slice(const std::byte* lines, int64_t block_at, const BlockSlice& slice,
                             int64_t octet, int v) {
  const int64_t at = block_at + slice.positions[octet] / 8;
  const VU first = load_bytes(lines, at, v);
  if (slice.dense) {
    return {spread_quad(first, slice.width), spread_quad(first >> 4 * slice.width, slice.width)};
  }
  const int shift = slice.positions[octet] % 8;
  const uint32_t mask = ((1U << slice.width) - 1) * 0x1010101U;
  return {first >> shift & mask, load_bytes(lines, at + 4, v) >> shift & mask};
}

template <int kFirst, int kSecond>
void pack_planes(const BlockInfo& block, const std::byte* lines, int64_t first, int64_t count,
                 std::byte* out, int64_t line_bytes) {
  const int block_bits = __builtin_ctz(block.size / 8);
  const BlockSlice* const slices = block.codes.slices;
  for (int64_t unit = first; unit < first + count; ++unit, out += (kFirst + kSecond) * line_bytes) {
    const int64_t block_at = (4 * unit >> block_bits) * block.bytes;
    const int64_t octet = 4 * unit & ((1 << block_bits) - 1);
    for (int v = 0; v < kPanelVectors; ++v) {
      VU words[kFirst + kSecond] = {};
      WOQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        Octets codes = load_slice(lines, block_at, slices[0], octet + i, v);
        if (kSecond != 0 && slices[1].width != 0) {
          const Octets upper = load_slice(lines, block_at, slices[1], octet + i, v);
          codes = {codes.low | upper.low << kFirst, codes.high | upper.high << kFirst};
        }
        if constexpr (kFirst == 8) {
          words[2 * i] = codes.low;
          words[2 * i + 1] = codes.high;
        } else {
          // Codes 0, 1, 4 and 5, and codes 2, 3, 6 and 7, give the even ones and the odd ones.
          const VU outer = (codes.low & 0xFFFFU) | codes.high << 16;
          const VU inner = codes.low >> 16 | (codes.high & 0xFFFF0000U);
          const VU quads[2] = {(outer & 0xFF00FFU) | (inner & 0xFF00FFU) << 8,
                               (outer >> 8 & 0xFF00FFU) | (inner & 0xFF00FF00U)};
          WOQ_UNROLL
          for (int q = 2 * i; q < 2 * i + 2; ++q) {
            const auto add = [&](int width, int low) {
              const uint32_t mask = ((1U << width) - 1) * 0x1010101U;
              words[low + q * width / 8] |= (quads[q % 2] >> low & mask) << q * width % 8;
            };
            add(kFirst, 0);
            if constexpr (kSecond != 0) add(kSecond, kFirst);
          }
        }
      }
      WOQ_UNROLL
      for (int w = 0; w < kFirst + kSecond; ++w) {
        store(out + w * line_bytes + v * kVectorBytes, words[w]);
      }
    }
  }
}

void pack_block_codes(const BlockInfo& block, const int* planes, const std::byte* lines,
                      int64_t first, int64_t count, const WordTile& out) {
  const auto pack = planes[0] == 8   ? pack_planes<8, 0>
                    : planes[0] == 2 ? (planes[1] == 0 ? pack_planes<2, 0> : pack_planes<2, 1>)
                    : planes[1] == 0 ? pack_planes<4, 0>
                                     : (planes[1] == 1 ? pack_planes<4, 1> : pack_planes<4, 2>);
  pack(block, lines, first, count, out.codes, 4 * out.ldb);
}

void pack_block_part(const BlockInfo& block, BlockPart part, const std::byte* lines, int64_t first,
                     int64_t count, std::byte* out) {
  const BlockField& field = block.parts[part];
  const int block_bits = __builtin_ctz(field.count);
  for (int64_t i = first; i < first + count; ++i) {
    const int64_t block_at = (i >> block_bits) * block.bytes;
    VU values[kPanelVectors] = {};
    int low = 0;
    for (const BlockSlice& slice : field.slices) {
      const int64_t bit = 8 * block_at + slice.positions[i & (field.count - 1)];
      WOQ_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const VU word = load<VU>(lines + (bit >> 5) * kLineBytes + v * kVectorBytes);
        values[v] |= (word >> static_cast<int>(bit & 31) & ((1U << slice.width) - 1)) << low;
      }
      low += slice.width;
    }
    WOQ_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      if (part < kSubScales) {
        store_halves(out, values[v]);
        out += 2 * kLanes;
      } else {
        using Bytes = uint8_t __attribute__((vector_size(kLanes)));
        store(out, __builtin_convertvector(values[v] - static_cast<uint32_t>(field.bias), Bytes));
        out += kLanes;
      }
    }
  }
}
