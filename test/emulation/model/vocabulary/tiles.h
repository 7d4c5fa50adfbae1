// The vocabulary of amx.h on the model's tile unit.

inline void load_tile_config(const void* config) { ::woq::model::ldtilecfg(config); }
inline void store_tile_config(void* config) { ::woq::model::sttilecfg(config); }
inline void release_tiles() { ::woq::model::tilerelease(); }

template <int kTile>
void zero_tile() {
  ::woq::model::tilezero(kTile);
}

template <int kTile>
void load_tile(const void* from, int64_t stride) {
  ::woq::model::tileloadd(kTile, from, stride, /*streaming=*/false);
}

template <int kTile>
void stream_tile(const void* from, int64_t stride) {
  ::woq::model::tileloadd(kTile, from, stride, /*streaming=*/true);
}

template <int kTile>
void store_tile(void* to, int64_t stride) {
  ::woq::model::tilestored(kTile, to, stride);
}

template <int kC, int kA, int kB>
void multiply_bf16_tiles() {
  ::woq::model::tdpbf16ps(kC, kA, kB);
}

template <int kC, int kA, int kB>
void multiply_int8_tiles() {
  ::woq::model::tdpbssd(kC, kA, kB);
}

inline void store_operands(std::byte* to, VU operands) { ::woq::model::vmovdqa64(to, &operands); }
