#include "runtime/tile_product.h"

#include <algorithm>

#include "base/registry.h"

namespace woq {
namespace {

using kernel::kPanel;
using kernel::Product;

constexpr int kOutlierBatch = 64;

// A tuned plan may have left the sizes that the streaming kernel takes.
bool streams(const Plan& plan) {
  return plan.streams && plan.mc <= plan.fused_rows &&
         plan.nc <= kernel::kMostStreamPanels * kPanel;
}

}  // namespace

TileProduct::TileProduct(const Setup& setup, const ConvertedX& x, ScratchLayout& per_thread)
    : setup_(setup), x_(x), reader_(setup, per_thread), check_(setup, x, per_thread) {
  const Plan& plan = setup.plan;
  const Engine& engine = *plan.numerics.engine;
  for (int i = 0; i < setup.job.layer_count; ++i) {
    weights_ = std::max(weights_, setup.job.layers[i].weight_count());
  }
  ldc_ = odd_lines(int64_t{4} * plan.nc) / 4;
  floats_per_weight_ = round_up(plan.mc, engine.uses_tiles() ? kernel::kTileRows : 1) * ldc_;
  total_ = per_thread.add<float>(sum_floats());
  partial_ = per_thread.add<float>(floats_per_weight_);
  if (streams(plan)) {
    stream_ = built_stream_kernel(engine, setup.problem.format);
    streamed_ = per_thread.add<float>(plan.numerics.segments * floats_per_weight_);
  }
  bias_ = per_thread.add<float>(plan.nc);
  outliers_ = per_thread.add<kernel::Outlier>(kOutlierBatch + plan.numerics.segment);
  // A fused stage may alternate between two buffers.
  const int64_t columns = plan.order == kernel::LoopOrder::kHorizontal ? plan.nc : engine.nr;
  const int64_t dequantized = 2 * round_up(columns, engine.nr) * plan.kc * engine.value_bytes;
  buffer_ = per_thread.add<std::byte>(std::max(dequantized, int64_t{16} * plan.nc));
}

// The Kc x Nr piece of a product that starts at k and at a panel.
Product TileProduct::part_of(const Product& whole, int32_t k, int32_t panel) const {
  const Engine& engine = *setup_.plan.numerics.engine;
  const int bits = info_of(setup_.problem.format).bits;
  const auto codes_at = [&](int64_t at_k, int64_t at_panel) {
    return whole.b.codes + at_k * bits / 8 * whole.b.ldb + 4 * at_panel * whole.b.panel_stride;
  };
  const int32_t strip = k >> __builtin_ctz(whole.strip);
  Product part = whole;
  part.depth = std::min(whole.kc, whole.depth - k);
  part.panels = std::min(engine.nr / kPanel, whole.panels - panel);
  part.a.values += int64_t{k} * engine.value_bytes;
  part.a.strips += strip * sizeof(kernel::XStrip);
  part.b.codes = codes_at(k, panel);
  const kernel::GroupTile& groups = whole.b.groups;
  part.b.groups = advance(
      groups, panel * groups.panel_stride + int64_t{k >> groups.shift} * groups.span_stride);
  part.c.values += int64_t{panel} * kPanel;
  // In a packed weight, the next segment follows this one.
  const int32_t next_panel = panel + part.panels;
  part.next = next_panel < whole.panels ? codes_at(k, next_panel) : codes_at(k + part.depth, 0);
  part.next_bytes = int64_t{part.depth} * bits / 8 * whole.b.ldb;
  return part;
}

void TileProduct::multiply_vertically(const Product& whole) const {
  const int32_t step = setup_.plan.numerics.engine->nr / kPanel;
  for (int32_t k = 0; k < whole.depth; k += whole.kc) {
    for (int32_t panel = 0; panel < whole.panels; panel += step) {
      const Product part = part_of(whole, k, panel);
      setup_.stages.dequantize(part);
      setup_.stages.multiply(part);
    }
  }
}

// The first row band dequantizes all of Kc x Nc, and the others find it in L2.
void TileProduct::multiply_horizontally(const Product& whole) const {
  const Engine& engine = *setup_.plan.numerics.engine;
  for (int32_t k = 0; k < whole.depth; k += whole.kc) {
    for (int32_t row = 0; row < whole.rows; row += engine.mr) {
      for (int32_t panel = 0; panel < whole.panels; panel += engine.nr / kPanel) {
        Product part = part_of(whole, k, panel);
        part.buffer += int64_t{panel} * kPanel * whole.kc * engine.value_bytes;
        if (row == 0) setup_.stages.dequantize(part);
        if (row != 0) part.next_bytes = 0;
        part.rows = std::min(engine.mr, whole.rows - row);
        part.a.values += row * part.a.lda;
        part.a.strips += row * part.a.lda;
        part.c.values += row * part.c.ldc;
        setup_.stages.multiply(part);
      }
    }
  }
}

void TileProduct::multiply_packed(const Product& product, bool fused) const {
  if (fused) {
    setup_.stages.fused(product);
  } else if (product.order == kernel::LoopOrder::kVertical) {
    multiply_vertically(product);
  } else {
    multiply_horizontally(product);
  }
}

// Each line asks for the one in its place in the piece that the thread will multiply next: the next
// segment, or the first of the next tile. So no stream ever starts cold.
int64_t TileProduct::bytes_ahead(const WeightPiece& piece, const kernel::BTile& b) const {
  const Plan& plan = setup_.plan;
  const int64_t bytes = plan.numerics.segment * info_of(setup_.problem.format).bits / 8 * kPanel;
  if (bytes > plan.prefetch) return plan.prefetch;
  if (piece.segment + 1 < plan.numerics.segments) return bytes;
  return 4 * b.panel_stride * piece.panels - piece.segment * bytes;
}

int32_t TileProduct::multiply_in_place(const WeightPiece& piece, Product product) const {
  const WeightView& weight = piece.weight;
  const ConstMatrix& codes = weight.plain().codes;
  const int64_t first = setup_.segment_start(piece.segment);
  const auto stage = codes.col_stride == 1   ? setup_.stages.multiply_nk
                     : codes.row_stride == 1 ? setup_.stages.multiply_kn
                                             : nullptr;
  if (stage == nullptr || !weight.packs_by_transposing() || weight.gather_override != nullptr ||
      first + product.depth > weight.k()) {
    return 0;
  }
  product.panels =
      static_cast<int32_t>(std::min<int64_t>(product.panels, (weight.n() - piece.col) / kPanel));
  product.b.codes = address_of(codes, piece.col, first * weight.layout().format().bits / 8);
  product.b.ldb = codes.col_stride == 1 ? codes.row_stride : codes.col_stride;
  return product.panels > 0 ? stage(product) : 0;
}

Product TileProduct::product_of(const Tile& tile, const WeightPiece& piece, bool continues,
                                float* c, std::byte* scratch) const {
  const Plan& plan = setup_.plan;
  const int segment = piece.segment;
  return {x_.tile(tile.chunk_row, segment),
          {nullptr, 0, 0, reader_.read_groups(piece, continues, scratch)},
          {c, ldc_},
          tile.rows,
          piece.panels,
          setup_.segment_depth(segment),
          plan.numerics.strip,
          plan.kc,
          plan.order,
          buffer_.in(scratch),
          /*next=*/nullptr,
          /*next_bytes=*/0,
          /*ahead=*/0};
}

void TileProduct::multiply_segment(const Tile& tile, const WeightView& weight, int segment,
                                   bool continues, float* c, std::byte* scratch) const {
  const Plan& plan = setup_.plan;
  if (!plan.numerics.engine->uses_tiles()) std::fill_n(c, tile.rows * ldc_, 0.0F);
  const WeightPiece piece{weight, tile.col, static_cast<int32_t>(ceil_div(tile.cols, kPanel)),
                          segment};
  Product product = product_of(tile, piece, continues, c, scratch);
  const bool fused = tile.rows <= plan.fused_rows || setup_.stages.multiply == nullptr;
  const int32_t done = fused && !weight.is_packed() ? multiply_in_place(piece, product) : 0;
  if (done == 0) {
    reader_.read_codes(piece, 0, product.depth, scratch, product.b);
    if (weight.is_packed()) product.ahead = bytes_ahead(piece, product.b);
    multiply_packed(product, fused);
  } else if (done < piece.panels) {
    Product rest = product;
    rest.panels -= done;
    rest.c.values += int64_t{done} * kPanel;
    rest.b.groups = advance(product.b.groups, done * product.b.groups.panel_stride);
    reader_.read_codes({weight, tile.col + int64_t{done} * kPanel, rest.panels, segment}, 0,
                       rest.depth, scratch, rest.b);
    multiply_packed(rest, fused);
  }

  add_outliers(tile, piece, product, /*gathered=*/done == 0, scratch);
  check_.mend(tile.row, tile.chunk_row, reader_, piece, product, /*gathered=*/done == 0, scratch);
}

// They go to the kernel in batches over the rows, so that the misses of one overlap the next's.
void TileProduct::add_outliers(const Tile& tile, const WeightPiece& piece, Product product,
                               bool gathered, std::byte* scratch) const {
  kernel::Outlier* const batch = outliers_.in(scratch);
  int32_t count = 0;
  for (int32_t row = 0; row < tile.rows; ++row) {
    const Leftovers& left = x_.leftovers(tile.chunk_row + row, piece.segment);
    if (left.outliers == 0 && count == 0) continue;
    if (left.outliers <= Leftovers::kNear) {
      for (int i = 0; i < Leftovers::kNear; ++i) {
        batch[count + i] = {left.near[i].k, left.near[i].value, row};
      }
    } else {
      const kernel::Outlier* far = x_.outliers(tile.chunk_row + row, piece.segment);
      for (int i = 0; i < left.outliers; ++i) batch[count + i] = {far[i].k, far[i].value, row};
    }
    count += left.outliers;
    if (count < (row + 1 < tile.rows ? kOutlierBatch : 1)) continue;
    for (int32_t i = 0, last = -1; !gathered && i < count; ++i) {
      const int32_t step = batch[i].k / kernel::kStep;
      if (step == last) continue;
      reader_.read_codes(piece, step * kernel::kStep, kernel::kStep, scratch, product.b);
      last = step;
    }
    setup_.stages.add_outliers(product, batch, count);
    count = 0;
  }
}

bool TileProduct::can_stream(const WeightView& weight) const {
  const Layout& layout = weight.layout();
  if (stream_ == nullptr || !weight.is_packed() || layout.has(kOffsets)) return false;
  // What a block holds for a group beyond K may be anything.
  if (layout.format().block != nullptr) return weight.k() == layout.depth;
  if (layout.format().e8m0_scales) return layout.tag.per_group[kScales] != 0;
  const DType dtype = layout.dtype(kScales);
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

void TileProduct::stream(const Tile& tile, const WeightView& weight, float* total,
                         std::byte* scratch) const {
  const Numerics& numerics = setup_.plan.numerics;
  const Layout& layout = weight.layout();
  float* const sums = numerics.segments == 1 ? total : streamed_.in(scratch);
  const auto panels = static_cast<int32_t>(ceil_div(tile.cols, kPanel));
  const bool per_group = layout.tag.per_group[kScales] != 0;
  uint32_t suspect_panels[kMaxSegments] = {};
  stream_({x_.tile(tile.chunk_row, 0),
           numerics.checks_sums ? x_.checks(tile.chunk_row, 0) : nullptr,
           x_.segment_rows(),
           weight.panel(tile.col / kPanel),
           weight.panel(ceil_div(weight.n(), kPanel)),
           layout.panel_bytes,
           {layout.parameter_at[kScales], layout.part_at[kBlockOffsets], layout.part_at[kSubScales],
            layout.part_at[kSubOffsets]},
           layout.dtype(kScales),
           per_group ? __builtin_ctzll(layout.tag.group_size) : 31,
           {sums, ldc_},
           floats_per_weight_,
           suspect_panels,
           tile.rows,
           panels,
           static_cast<int32_t>(layout.depth),
           static_cast<int32_t>(numerics.segment),
           numerics.strip,
           setup_.plan.streams_to_l1});

  // Outliers and suspects are few. Only they need the parameters in fp32.
  const float* parts[kMaxSegments];
  for (int segment = 0; segment < numerics.segments; ++segment) {
    float* const c = sums + segment * floats_per_weight_;
    parts[segment] = c;
    const auto finish = [&](int32_t first, int32_t count) {
      const WeightPiece piece{weight, tile.col + int64_t{first} * kPanel, count, segment};
      Product product = product_of(tile, piece, false, c + int64_t{first} * kPanel, scratch);
      reader_.read_codes(piece, 0, product.depth, scratch, product.b);
      add_outliers(tile, piece, product, /*gathered=*/true, scratch);
      check_.mend(tile.row, tile.chunk_row, reader_, piece, product, /*gathered=*/true, scratch);
    };
    int32_t outliers = 0;
    for (int32_t row = 0; row < tile.rows; ++row) {
      outliers |= x_.leftovers(tile.chunk_row + row, segment).outliers;
    }
    if (outliers != 0) finish(0, panels);
    for (uint32_t left = suspect_panels[segment]; outliers == 0 && left != 0; left &= left - 1) {
      finish(__builtin_ctz(left), 1);
    }
  }
  if (sums == total) return;
  for (int64_t at = 0; at < tile.rows * ldc_; at += ldc_) {
    setup_.data.reduce(parts, nullptr, numerics.segments, int64_t{panels} * kPanel, total + at,
                       DType::kFloat32);
    for (int segment = 0; segment < numerics.segments; ++segment) parts[segment] += ldc_;
  }
}

void TileProduct::run_whole(const Tile& tile, std::byte* scratch) const {
  const int segments = setup_.plan.numerics.segments;
  float* const partial = partial_.in(scratch);
  for (int w = 0; w < tile.layer->weight_count(); ++w) {
    float* const total = total_.in(scratch) + w * floats_per_weight_;
    if (can_stream(*tile.layer->weights[w])) {
      stream(tile, *tile.layer->weights[w], total, scratch);
      continue;
    }
    if (segments == 0) std::fill_n(total, tile.rows * ldc_, 0.0F);
    for (int segment = 0; segment < segments; ++segment) {
      const bool first = segment == 0;
      multiply_segment(tile, *tile.layer->weights[w], segment, !first, first ? total : partial,
                       scratch);
      const float* const parts[] = {total, partial};
      if (!first) setup_.data.reduce(parts, nullptr, 2, tile.rows * ldc_, total, DType::kFloat32);
    }
  }
  store(tile, total_.in(scratch), scratch);
}

void TileProduct::run_segment(const Tile& tile, int segment, float* sums,
                              std::byte* scratch) const {
  for (int w = 0; w < tile.layer->weight_count(); ++w) {
    multiply_segment(tile, *tile.layer->weights[w], segment, false, sums + w * floats_per_weight_,
                     scratch);
  }
}

void TileProduct::finish_segments(const Tile& tile, const float* sums, std::byte* scratch) const {
  const int segments = setup_.plan.numerics.segments;
  for (int w = 0; w < tile.layer->weight_count(); ++w) {
    const float* parts[kMaxSegments];
    for (int s = 0; s < segments; ++s) parts[s] = sums + s * sum_floats() + w * floats_per_weight_;
    setup_.data.reduce(parts, nullptr, segments, tile.rows * ldc_,
                       total_.in(scratch) + w * floats_per_weight_, DType::kFloat32);
  }
  store(tile, total_.in(scratch), scratch);
}

void TileProduct::store(const Tile& tile, float* sums, std::byte* scratch) const {
  const Layer& layer = *tile.layer;
  const kernel::DataStages& data = setup_.data;
  const auto bias_of = [&](int w) -> const float* {
    if (!layer.biases[w].present()) return nullptr;
    read_as_fp32(data, layer.biases[w], 0, tile.col, tile.cols, bias_.in(scratch));
    return bias_.in(scratch);
  };

  if (layer.store != nullptr) {
    FinishedTile finished{{}, ldc_, tile.row, tile.col, tile.rows, tile.cols};
    for (int w = 0; w < layer.weight_count(); ++w) {
      float* const values = finished.values[w] = sums + w * floats_per_weight_;
      if (const float* bias = bias_of(w)) {
        data.store({values, ldc_}, bias, tile.rows, tile.cols, values, ldc_, DType::kFloat32);
      }
    }
    layer.store(layer.context, finished);
    return;
  }

  const Matrix& y = layer.y;
  const int64_t row = tile.row - layer.row_begin;
  if (y.col_stride == 1) {
    data.store({sums, ldc_}, bias_of(0), tile.rows, tile.cols, address_of(y, row, tile.col),
               y.row_stride, y.dtype);
    return;
  }
  auto* const rounded = reinterpret_cast<std::byte*>(partial_.in(scratch));
  const int64_t size = size_of(y.dtype);
  data.store({sums, ldc_}, bias_of(0), tile.rows, tile.cols, rounded, ldc_, y.dtype);
  for (int64_t r = 0; r < tile.rows; ++r) {
    copy_elements(rounded + r * ldc_ * size, 1, address_of(y, row + r, tile.col), y.col_stride,
                  tile.cols, size);
  }
}

}  // namespace woq
