// What the harness calls, through ctypes, in the shim of each peer that has no Python interface.
#ifndef WOQ_BENCHMARKS_PEERS_PEER_H_
#define WOQ_BENCHMARKS_PEERS_PEER_H_

#include <cstdint>

struct Peer;

extern "C" {

// The harness looks for this name, so that it never calls a shim that was built for other
// arguments.
__attribute__((used)) inline void peer_interface_2() {}

const char* peer_version();

// Makes `copies` copies of an [n, k] weight. Each shim says what it takes as `type` and operands,
// which must outlive the peer; `zeros` may be null. Gives null if it has no such type.
Peer* peer_create(const char* type, int64_t n, int64_t k, int64_t group_size, const void* codes,
                  const void* scales, const void* zeros, int copies);

// Readies calls for dense x [m, k] and y [m, n], both of `dtype` (fp32, bf16 or fp16), or x of
// uint8 and y of fp32. Gives the name of the kernel, or "!" and the reason why no fast kernel
// serves the call.
const char* peer_bind(Peer* peer, const char* dtype, int64_t m, void* x, void* y, int threads);

// Makes `count` calls, each on the next copy of the weight. Gives false if one fails.
bool peer_run(Peer* peer, int64_t count);

void peer_destroy(Peer* peer);
}

#endif  // WOQ_BENCHMARKS_PEERS_PEER_H_
