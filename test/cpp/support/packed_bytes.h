// Packed weights as bytes that may be damaged.
#ifndef WOQ_TEST_SUPPORT_PACKED_BYTES_H_
#define WOQ_TEST_SUPPORT_PACKED_BYTES_H_

#include <cstdint>
#include <string>
#include <vector>

namespace woq::test {

using Bytes = std::vector<char>;

inline constexpr int64_t kTagBytes = 64;

// Uses the bytes in every way, from memory that ends where they do. Returns the error, if any.
std::string try_to_use(const Bytes& bytes);

// Makes the checksum right again, as a faulty or hostile writer's would be.
void reseal(Bytes& bytes);

}  // namespace woq::test

#endif  // WOQ_TEST_SUPPORT_PACKED_BYTES_H_
