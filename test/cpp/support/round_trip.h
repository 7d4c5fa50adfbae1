// Checks that a packed weight gives back what went in. An empty string means that it does.
#ifndef WOQ_TEST_SUPPORT_ROUND_TRIP_H_
#define WOQ_TEST_SUPPORT_ROUND_TRIP_H_

#include <string>

#include "support/call.h"

namespace woq::test {

// Both draw the placements and types of their outputs.
std::string find_unpack_error(const Weight& weight, const PackedWeight& packed, Random& random);
// From the packed weight and from the view, whole and by rows.
std::string find_dequantize_error(const Weight& weight, const PackedWeight& packed, Random& random);

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_ROUND_TRIP_H_
