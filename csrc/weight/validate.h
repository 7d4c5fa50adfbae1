// The rules that a weight keeps, in whichever form it comes. validate() applies them all.
#ifndef WOQ_WEIGHT_VALIDATE_H_
#define WOQ_WEIGHT_VALIDATE_H_

#include <woq/weight.h>

namespace woq {

void check_format(Format format);
DType code_type(Format format);
void check_sizes(Format format, int64_t n, int64_t k, int64_t group_size);
void check_parameter_type(Format format, int parameter, DType dtype);

}  // namespace woq

#endif  // WOQ_WEIGHT_VALIDATE_H_
