// Computes and stores tiles of y: the loops over segments, Kc and Nr around the micro-kernels.
#ifndef WOQ_RUNTIME_TILE_PRODUCT_H_
#define WOQ_RUNTIME_TILE_PRODUCT_H_

#include "runtime/converted_x.h"
#include "runtime/sum_check.h"
#include "runtime/weight_reader.h"
#include "stream_contract.h"

namespace woq {

// At most Mc x Nc of one layer's y.
struct Tile {
  const Layer* layer;
  int64_t row;        // of the job
  int64_t chunk_row;  // of the converted x
  int64_t col;
  int32_t rows;
  int32_t cols;
};

// Sums are kept as sum_floats() values: Mc padded rows for each weight of the layer.
class TileProduct {
 public:
  TileProduct(const Setup& setup, const ConvertedX& x, ScratchLayout& per_thread);

  int64_t sum_floats() const { return weights_ * floats_per_weight_; }

  // Multiplies over all of K and stores.
  void run_whole(const Tile& tile, std::byte* scratch) const;

  // For split-K: one segment's sums, and then the store of the segments' sums, sum_floats() apart.
  void run_segment(const Tile& tile, int segment, float* sums, std::byte* scratch) const;
  void finish_segments(const Tile& tile, const float* sums, std::byte* scratch) const;

 private:
  bool can_stream(const WeightView& weight) const;
  void stream(const Tile& tile, const WeightView& weight, float* total, std::byte* scratch) const;
  // With the parameters of the piece, but not yet its codes.
  kernel::Product product_of(const Tile& tile, const WeightPiece& piece, bool continues, float* c,
                             std::byte* scratch) const;
  void multiply_segment(const Tile& tile, const WeightView& weight, int segment, bool continues,
                        float* c, std::byte* scratch) const;
  // Returns how many of the first panels it could take without gathering them.
  int32_t multiply_in_place(const WeightPiece& piece, kernel::Product product) const;
  void add_outliers(const Tile& tile, const WeightPiece& piece, kernel::Product product,
                    bool gathered, std::byte* scratch) const;
  int64_t bytes_ahead(const WeightPiece& piece, const kernel::BTile& b) const;
  void multiply_packed(const kernel::Product& product, bool fused) const;
  void multiply_vertically(const kernel::Product& whole) const;
  void multiply_horizontally(const kernel::Product& whole) const;
  kernel::Product part_of(const kernel::Product& whole, int32_t k, int32_t panel) const;
  void store(const Tile& tile, float* sums, std::byte* scratch) const;

  const Setup& setup_;
  const ConvertedX& x_;
  WeightReader reader_;
  SumCheck check_;
  kernel::StreamKernel stream_ = nullptr;
  int weights_ = 1;
  int64_t ldc_;
  int64_t floats_per_weight_;
  Slot<float> total_;
  Slot<float> partial_;
  Slot<float> streamed_;  // the sums of each segment
  Slot<float> bias_;
  Slot<kernel::Outlier> outliers_;
  Slot<std::byte> buffer_;
};

}  // namespace woq

#endif  // WOQ_RUNTIME_TILE_PRODUCT_H_
