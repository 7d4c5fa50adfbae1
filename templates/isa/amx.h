// The tile instructions. They are assembly because GCC's intrinsics hide what they read: it drops
// the stores to a configuration, and to a buffer that only a tile load reads.

WOQ_INLINE void load_tile_config(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

// Writes 64 zeros if the tiles are not configured.
WOQ_INLINE void store_tile_config(void* config) {
  asm volatile("sttilecfg (%0)" : : "r"(config) : "memory");
}

WOQ_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
WOQ_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
WOQ_INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

// As load_tile, with the hint that L1 need not keep the lines.
template <int kTile>
WOQ_INLINE void stream_tile(const void* from, int64_t stride) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

template <int kTile>
WOQ_INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
}

// C += A * B for bf16 pairs, in fp32. Subnormals, in and out, count as zero.
template <int kC, int kA, int kB>
WOQ_INLINE void multiply_bf16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
}

// C += A * B for quads of signed bytes, in int32.
template <int kC, int kA, int kB>
WOQ_INLINE void multiply_int8_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
}

// Stores a line of dequantized B. `to` is aligned to 64 bytes.
WOQ_INLINE void store_operands(std::byte* to, VU operands) {
  _mm512_store_si512(to, raw(operands));
}
