// The codes of one row, between the caller's `codes`, packed words, and a byte a code.
#ifndef WOQ_WEIGHT_CODES_H_
#define WOQ_WEIGHT_CODES_H_

#include <woq/types.h>

#include <cstddef>
#include <cstdint>

#include "base/format.h"

namespace woq {

// Eight consecutive codes, one to a byte, with the first in the lowest.
using Octet = uint64_t;

// Buffers of octets hold this many codes: whole blocks and whole units of any format.
inline constexpr int64_t kChunkCodes = 256;
inline constexpr int64_t kChunkOctets = kChunkCodes / 8;

// A row of `codes`: a little-endian stream of bits, or blocks. It touches no byte outside the row.
class PlainRow {
 public:
  PlainRow(const FormatInfo& format, const ConstMatrix& codes, int64_t n, int64_t k);

  // The octets from `first` on. Codes past K are zero.
  void read(int64_t first, int64_t count, Octet* out) const;

  // Of a stream of bits.
  uint8_t code(int64_t k) const;

  // An element of a part, counted along the whole row: a half's bits, or a byte's.
  uint16_t part(BlockPart part, int64_t index) const;

 private:
  uint8_t byte(int64_t at) const { return bytes_[at * stride_]; }
  uint64_t eight_bytes(int64_t at) const;

  const FormatInfo& format_;
  const uint8_t* bytes_;
  int64_t stride_;
  int64_t size_;
  int64_t k_;
};

// Clears a row of `codes`, and then fills it. Each code and each element is written at most once.
class PlainRowWriter {
 public:
  PlainRowWriter(const FormatInfo& format, const Matrix& codes, int64_t n);

  void write(int64_t first, int64_t count, const Octet* octets) const;
  void write_code(int64_t k, uint8_t code) const;  // of a stream of bits
  void write_part(BlockPart part, int64_t index, uint16_t value) const;

 private:
  void add_bytes(int64_t at, int count, uint64_t bytes) const;

  const FormatInfo& format_;
  uint8_t* bytes_;
  int64_t stride_;
  int64_t size_;
};

// Between octets and the words of one packed column, which are `stride` bytes apart. Where the
// planes go in units, `count` is of whole units. See layout.h.
void octets_to_words(const FormatInfo& format, const Octet* octets, int64_t count, std::byte* words,
                     int64_t stride);
void words_to_octets(const FormatInfo& format, const std::byte* words, int64_t stride,
                     int64_t count, Octet* octets);

}  // namespace woq

#endif  // WOQ_WEIGHT_CODES_H_
