#include "weight/codes.h"

#include <algorithm>
#include <cstring>

#include "weight/elements.h"

namespace woq {
namespace {

constexpr uint64_t low_bits(int count) { return (uint64_t{1} << count) - 1; }
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr uint64_t kEachHalf = 0x0001000100010001;
constexpr uint64_t kEachWord = 0x0000000100000001;

// From the low 8 * width bits of `dense`, and back.
inline Octet spread(uint64_t dense, int width) {
  const auto halve = [&](int bits, uint64_t each, int distance) {
    const uint64_t mask = low_bits(bits) * each;
    dense = (dense & mask) | (dense >> bits & mask) << distance;
  };
  halve(4 * width, 1, 32);
  halve(2 * width, kEachWord, 16);
  halve(width, kEachHalf, 8);
  return dense;
}

inline uint64_t compress(Octet octet, int width) {
  const auto join = [&](int bits, uint64_t each, int distance) {
    const uint64_t mask = low_bits(distance) * each;
    octet = (octet & mask) | (octet >> distance & mask) << bits;
  };
  join(width, kEachHalf, 8);
  join(2 * width, kEachWord, 16);
  join(4 * width, 1, 32);
  return octet;
}

// Where the slices of a field keep element `index` of a row, if a block has 2^shift elements.
struct Place {
  Place(const BlockInfo& block, int shift, int64_t index)
      : block_at((index >> shift) * block.bytes), element(index & low_bits(shift)) {}

  int64_t byte(const BlockSlice& slice) const { return block_at + slice.positions[element] / 8; }
  int bit(const BlockSlice& slice) const { return slice.positions[element] % 8; }

  int64_t block_at;
  uint64_t element;
};

// Swaps the bits of `mask` with those `distance` above them.
inline uint64_t swap_bits(uint64_t bits, uint64_t mask, int distance) {
  const uint64_t differ = (bits ^ bits >> distance) & mask;
  return bits ^ differ ^ differ << distance;
}

// Between an octet and its two quads: the even codes, then the odd ones.
inline uint64_t to_quads(Octet octet) {
  return swap_bits(swap_bits(octet, 0xFF00 * kEachWord, 8), 0xFFFF0000, 16);
}
inline Octet from_quads(uint64_t quads) {
  return swap_bits(swap_bits(quads, 0xFFFF0000, 16), 0xFF00 * kEachWord, 8);
}

// Calls fn(quad, word, shift, mask, low) for each of a unit's 8 quads in each plane: the bits
// `mask << shift` of that word of the unit are the bits `mask << low` of the quad's four codes.
template <int kFirst, int kSecond, typename Fn>
void for_each_quad(const Fn& fn) {
  const auto plane = [&](int width, int low) {
    const auto mask = static_cast<uint32_t>(low_bits(width) * kEachByte);
#pragma GCC unroll 8
    for (int quad = 0; quad < 8; ++quad) {
      fn(quad, low + quad * width / 8, quad * width % 8, mask, low);
    }
  };
  plane(kFirst, 0);
  if constexpr (kSecond != 0) plane(kSecond, kFirst);
}

template <int kFirst, int kSecond>
struct Units {
  static constexpr int kWords = kFirst + kSecond;

  static void pack(const Octet* octets, int64_t count, std::byte* out, int64_t stride) {
    for (int64_t i = 0; i < count; i += 4, out += kWords * stride) {
      const uint64_t pairs[4] = {to_quads(octets[i]), to_quads(octets[i + 1]),
                                 to_quads(octets[i + 2]), to_quads(octets[i + 3])};
      uint32_t words[kWords] = {};
      for_each_quad<kFirst, kSecond>([&](int quad, int word, int shift, uint32_t mask, int low) {
        words[word] |= (pairs[quad / 2] >> (quad % 2 * 32 + low) & mask) << shift;
      });
      for (int w = 0; w < kWords; ++w) std::memcpy(out + w * stride, &words[w], 4);
    }
  }

  static void unpack(const std::byte* words, int64_t stride, int64_t count, Octet* out) {
    for (int64_t i = 0; i < count; i += 4, words += kWords * stride) {
      uint64_t pairs[4] = {};
      for_each_quad<kFirst, kSecond>([&](int quad, int word, int shift, uint32_t mask, int low) {
        const uint64_t held = load_unaligned<uint32_t>(words + word * stride) >> shift & mask;
        pairs[quad / 2] |= held << (quad % 2 * 32 + low);
      });
      for (int j = 0; j < 4; ++j) out[i + j] = from_quads(pairs[j]);
    }
  }
};

template <typename Fn>
void with_units(const FormatInfo& format, const Fn& fn) {
  if (format.planes[0] == 2) return format.planes[1] == 0 ? fn(Units<2, 0>{}) : fn(Units<2, 1>{});
  return format.planes[1] == 1 ? fn(Units<4, 1>{}) : fn(Units<4, 2>{});
}

}  // namespace

PlainRow::PlainRow(const FormatInfo& format, const ConstMatrix& codes, int64_t n, int64_t k)
    : format_(format),
      bytes_(reinterpret_cast<const uint8_t*>(address_of(codes, n, 0))),
      stride_(codes.col_stride),
      size_(codes.cols),
      k_(k) {}

inline uint64_t PlainRow::eight_bytes(int64_t at) const {
  if (stride_ == 1 && at + 8 <= size_) return load_unaligned<uint64_t>(bytes_ + at);
  uint64_t bytes = 0;
  for (int64_t i = 0; i < std::min<int64_t>(8, size_ - at); ++i) {
    bytes |= uint64_t{byte(at + i)} << (8 * i);
  }
  return bytes;
}

void PlainRow::read(int64_t first, int64_t count, Octet* __restrict out) const {
  std::fill_n(out, count, 0);
  count = std::min(count, ceil_div(k_, 8) - first);
  if (count <= 0) return;
  if (const BlockInfo* block = format_.block) {
    const int shift = __builtin_ctz(block->size / 8);
    int low = 0;
    for (const BlockSlice& slice : block->codes.slices) {
      const uint64_t mask = low_bits(slice.width) * kEachByte;
      for (int64_t i = 0; slice.width != 0 && i < count; ++i) {
        const Place place(*block, shift, first + i);
        const uint64_t bytes = eight_bytes(place.byte(slice));
        out[i] |= (slice.dense ? spread(bytes, slice.width) : bytes >> place.bit(slice) & mask)
                  << low;
      }
      low += slice.width;
    }
  } else {
    const int bits = format_.bits;
    for (int64_t i = 0; i < count; ++i) out[i] = spread(eight_bytes((first + i) * bits), bits);
  }
  if (8 * (first + count) > k_) out[count - 1] &= low_bits(static_cast<int>(k_ % 8 * 8));
}

uint8_t PlainRow::code(int64_t k) const {
  const int64_t bit = k * format_.bits;
  return eight_bytes(bit / 8) >> bit % 8 & low_bits(format_.bits);
}

uint16_t PlainRow::part(BlockPart part, int64_t index) const {
  const BlockField& field = format_.block->parts[part];
  const Place place(*format_.block, __builtin_ctz(field.count), index);
  const auto bits = [&](const BlockSlice& slice) {
    return byte(place.byte(slice)) >> place.bit(slice) & low_bits(slice.width);
  };
  const uint64_t value = bits(field.slices[0]) | bits(field.slices[1]) << field.slices[0].width;
  return (value - field.bias) & low_bits(8 * static_cast<int>(size_of(part)));
}

PlainRowWriter::PlainRowWriter(const FormatInfo& format, const Matrix& codes, int64_t n)
    : format_(format),
      bytes_(reinterpret_cast<uint8_t*>(address_of(codes, n, 0))),
      stride_(codes.col_stride),
      size_(codes.cols) {
  if (stride_ == 1) {
    std::fill_n(bytes_, size_, 0);
  } else {
    for (int64_t i = 0; i < size_; ++i) bytes_[i * stride_] = 0;
  }
}

inline void PlainRowWriter::add_bytes(int64_t at, int count, uint64_t bytes) const {
  if (count == 8 && stride_ == 1 && at + 8 <= size_) {
    bytes |= load_unaligned<uint64_t>(bytes_ + at);
    std::memcpy(bytes_ + at, &bytes, sizeof(bytes));
    return;
  }
  for (int64_t i = 0; i < std::min<int64_t>(count, size_ - at); ++i) {
    bytes_[(at + i) * stride_] |= static_cast<uint8_t>(bytes >> (8 * i));
  }
}

void PlainRowWriter::write(int64_t first, int64_t count, const Octet* octets) const {
  const BlockInfo* block = format_.block;
  const int bits = format_.bits;
  for (int64_t i = 0; i < count; ++i) {
    if (block == nullptr) {
      add_bytes((first + i) * bits, bits, compress(octets[i], bits));
      continue;
    }
    const Place place(*block, __builtin_ctz(block->size / 8), first + i);
    Octet rest = octets[i];
    for (const BlockSlice& slice : block->codes.slices) {
      if (slice.width == 0) break;
      const Octet held = rest & low_bits(slice.width) * kEachByte;
      if (slice.dense) {
        add_bytes(place.byte(slice), slice.width, compress(held, slice.width));
      } else {
        add_bytes(place.byte(slice), 8, held << place.bit(slice));
      }
      rest >>= slice.width;
    }
  }
}

void PlainRowWriter::write_code(int64_t k, uint8_t code) const {
  const int64_t bit = k * format_.bits;
  add_bytes(bit / 8, 2, uint64_t{code} << bit % 8);
}

void PlainRowWriter::write_part(BlockPart part, int64_t index, uint16_t value) const {
  const BlockField& field = format_.block->parts[part];
  const Place place(*format_.block, __builtin_ctz(field.count), index);
  uint64_t rest = value + field.bias;
  for (const BlockSlice& slice : field.slices) {
    add_bytes(place.byte(slice), 1, (rest & low_bits(slice.width)) << place.bit(slice));
    rest >>= slice.width;
  }
}

void octets_to_words(const FormatInfo& format, const Octet* octets, int64_t count, std::byte* words,
                     int64_t stride) {
  const auto put = [&](int64_t index, uint64_t bits) {
    const auto word = static_cast<uint32_t>(bits);
    std::memcpy(words + index * stride, &word, sizeof(word));
  };
  if (format.bits == 4) {
    for (int64_t i = 0; i < count; ++i) put(i, compress(octets[i], 4));
  } else if (format.bits == 8) {
    for (int64_t i = 0; i < count; ++i) {
      put(2 * i, octets[i]);
      put(2 * i + 1, octets[i] >> 32);
    }
  } else {
    with_units(format, [&](auto units) { units.pack(octets, count, words, stride); });
  }
}

void words_to_octets(const FormatInfo& format, const std::byte* words, int64_t stride,
                     int64_t count, Octet* octets) {
  const auto word = [&](int64_t index) -> uint64_t {
    return load_unaligned<uint32_t>(words + index * stride);
  };
  if (format.bits == 4) {
    for (int64_t i = 0; i < count; ++i) octets[i] = spread(word(i), 4);
  } else if (format.bits == 8) {
    for (int64_t i = 0; i < count; ++i) octets[i] = word(2 * i) | word(2 * i + 1) << 32;
  } else {
    with_units(format, [&](auto units) { units.unpack(words, stride, count, octets); });
  }
}

}  // namespace woq
