// Probes of the running machine's limits. Each does a fixed amount of work on OpenMP's threads and
// returns that amount, or 0 if it cannot run here; the caller holds the clock.
#ifndef WOQ_BENCHMARKS_PROBES_PROBES_H_
#define WOQ_BENCHMARKS_PROBES_PROBES_H_

#include <cstdint>

#define WOQ_PROBE_API extern "C" __attribute__((visibility("default")))

// Runs `batches` batches of about 100,000 independent multiply-adds in registers, as the engine
// that explain() calls "<isa> <arithmetic>" would. Returns the operations, two for each product.
WOQ_PROBE_API double woq_probe_peak(const char* isa, const char* arithmetic, int64_t batches,
                                    int threads);

// Reads nearly all of `size` bytes at 64-byte aligned `data`, each thread from 1 to 8 `streams` at
// once, prefetching `prefetch` bytes ahead (0 for none). Returns the bytes read.
WOQ_PROBE_API double woq_probe_read(const void* data, int64_t size, int streams, int prefetch,
                                    int threads);

#endif  // WOQ_BENCHMARKS_PROBES_PROBES_H_
