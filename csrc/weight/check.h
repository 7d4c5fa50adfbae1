// The checks that every matrix of a caller passes.
#ifndef WOQ_WEIGHT_CHECK_H_
#define WOQ_WEIGHT_CHECK_H_

#include <woq/types.h>

#include <string>

#include "base/refuse.h"

namespace woq {

// "[rows, cols]".
std::string shape_of(const ConstMatrix& matrix);

// Refuses a view that cannot be one: an unknown type, a negative size, null data, or an extent
// that overflows.
void check_view(const char* name, const ConstMatrix& matrix);

// Also refuses a view in which two elements share an address.
void check_output(const char* name, const Matrix& matrix);

// Also refuses a buffer without the shape and type of `wanted`. `why` says what asks for those.
void check_buffer(const char* name, const Matrix& buffer, const ConstMatrix& wanted,
                  const char* why);

// x, y and dequantized weights are fp32, bf16 or fp16.
void check_activation_type(const char* name, DType dtype);

// Whether the ranges of addresses of two checked views meet.
bool ranges_meet(const ConstMatrix& a, const ConstMatrix& b);

}  // namespace woq

#endif  // WOQ_WEIGHT_CHECK_H_
