// A row of the generated table of formats, kFormats in tables.h, which woq::Format indexes.
#ifndef WOQ_BASE_FORMAT_H_
#define WOQ_BASE_FORMAT_H_

namespace woq {

struct FormatInfo {
  const char* name;
  int bits;
  int default_zero;
  bool takes_zeros;
  int group_size;  // if the format fixes it
  bool e8m0_scales;
  float values[16];  // of the codes of a 4-bit format
};

}  // namespace woq

#endif  // WOQ_BASE_FORMAT_H_
