// oneDNN's matmul with weight decompression, or on bytes. `type` is int8, int4 (signed), mxfp4 or
// fp8; `codes` is [n, k], and `scales` is [k / group_size, n], in fp32 or for mxfp4 in E8M0, as are
// `zeros` in int8.
#include <cstdint>
#include <cstring>
#include <memory>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <unordered_map>
#include <vector>

#include "peer.h"

namespace {

using dnnl::memory;
using Type = memory::data_type;
using Tag = memory::format_tag;

}  // namespace

struct Peer {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  int64_t n = 0;
  int64_t k = 0;
  int64_t group_size = 0;
  memory codes;
  std::vector<memory> scales;
  std::vector<memory> zeros;
  std::vector<memory> weights;  // in the layout that the bound primitive chose
  dnnl::matmul matmul;
  std::vector<std::unordered_map<int, memory>> calls;
  size_t next = 0;
  std::string kernel;
};

namespace {

memory copy_of(const memory::desc& desc, const dnnl::engine& engine, const void* data) {
  memory copy(desc, engine);
  std::memcpy(copy.get_data_handle(), data, desc.get_size());
  return copy;
}

dnnl::matmul::primitive_desc describe(const Peer& peer, Type type, int64_t m, Tag layout) {
  dnnl::primitive_attr attributes;
  const Type scale_type = peer.scales.front().get_desc().get_data_type();
  const bool per_channel = peer.group_size == peer.k;
  const int mask = per_channel ? 2 : 3;
  const auto groups = per_channel ? memory::dims{} : memory::dims{peer.group_size, 1};
  attributes.set_scales(DNNL_ARG_WEIGHTS, mask, groups, scale_type);
  if (!peer.zeros.empty()) attributes.set_zero_points(DNNL_ARG_WEIGHTS, mask, groups, Type::s8);
  dnnl::fpmath_mode mode = dnnl::fpmath_mode::strict;
  if (type == Type::bf16) mode = dnnl::fpmath_mode::bf16;
  if (type == Type::f16) mode = dnnl::fpmath_mode::f16;
  const bool is_integer = type == Type::u8;
  attributes.set_fpmath_mode(mode, /*apply_to_int=*/!is_integer);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return {peer.engine, memory::desc({m, peer.k}, type, Tag::ab),
          memory::desc({peer.k, peer.n}, peer.codes.get_desc().get_data_type(), layout),
          memory::desc({m, peer.n}, is_integer ? Type::f32 : type, Tag::ab), attributes};
}

// The layout that the kernel prefers, unless oneDNN cannot reorder this type of code into it.
dnnl::matmul::primitive_desc describe(const Peer& peer, Type type, int64_t m) {
  const auto preferred = describe(peer, type, m, Tag::any);
  const dnnl::reorder::primitive_desc reorder(peer.engine, peer.codes.get_desc(), peer.engine,
                                              preferred.weights_desc(), {}, /*allow_empty=*/true);
  return reorder ? preferred : describe(peer, type, m, Tag::ba);
}

void lay_out_weights(Peer& peer, const memory::desc& layout) {
  if (!peer.weights.empty() && peer.weights.front().get_desc() == layout) return;
  memory first = peer.codes;
  if (layout != peer.codes.get_desc()) {
    first = memory(layout, peer.engine);
    dnnl::reorder(peer.codes, first).execute(peer.stream, peer.codes, first);
    peer.stream.wait();
  }
  peer.weights = {first};
  while (peer.weights.size() < peer.scales.size()) {
    peer.weights.push_back(copy_of(layout, peer.engine, first.get_data_handle()));
  }
}

}  // namespace

const char* peer_version() {
  static const std::string version =
      std::to_string(dnnl_version()->major) + "." + std::to_string(dnnl_version()->minor);
  return version.c_str();
}

Peer* peer_create(const char* type, int64_t n, int64_t k, int64_t group_size, const void* codes,
                  const void* scales, const void* zeros, int copies) try {
  const std::unordered_map<std::string, Type> types = {
      {"int8", Type::s8}, {"int4", Type::s4}, {"mxfp4", Type::f4_e2m1}, {"fp8", Type::f8_e4m3}};
  const Type code_type = types.at(type);
  auto peer = std::make_unique<Peer>();
  peer->n = n;
  peer->k = k;
  peer->group_size = group_size;
  peer->codes = memory({{k, n}, code_type, Tag::ba}, peer->engine, const_cast<void*>(codes));
  const Type scale_type = code_type == Type::f4_e2m1 ? Type::e8m0 : Type::f32;
  for (int i = 0; i < copies; ++i) {
    peer->scales.push_back(
        copy_of({{k / group_size, n}, scale_type, Tag::ab}, peer->engine, scales));
    if (zeros == nullptr) continue;
    peer->zeros.push_back(copy_of({{k / group_size, n}, Type::s8, Tag::ab}, peer->engine, zeros));
  }
  return peer.release();
} catch (const std::exception&) {
  return nullptr;
}

// The thread count is OpenMP's, which the harness has set.
const char* peer_bind(Peer* peer, const char* dtype, int64_t m, void* x, void* y,
                      int /*threads*/) try {
  const std::unordered_map<std::string, Type> types = {
      {"fp32", Type::f32}, {"bf16", Type::bf16}, {"fp16", Type::f16}, {"uint8", Type::u8}};
  const auto description = describe(*peer, types.at(dtype), m);
  peer->kernel = description.impl_info_str();
  if (peer->kernel.rfind("ref", 0) == 0) return "!only its reference kernel serves this call";
  lay_out_weights(*peer, description.weights_desc());
  peer->matmul = dnnl::matmul(description);
  const memory source(description.src_desc(), peer->engine, x);
  const memory destination(description.dst_desc(), peer->engine, y);
  const memory scratch(description.scratchpad_desc(), peer->engine);
  peer->calls.clear();
  for (size_t i = 0; i < peer->weights.size(); ++i) {
    peer->calls.push_back({{DNNL_ARG_SRC, source},
                           {DNNL_ARG_WEIGHTS, peer->weights[i]},
                           {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, peer->scales[i]},
                           {DNNL_ARG_SCRATCHPAD, scratch},
                           {DNNL_ARG_DST, destination}});
    if (peer->zeros.empty()) continue;
    peer->calls.back()[DNNL_ARG_ATTR_ZERO_POINTS | DNNL_ARG_WEIGHTS] = peer->zeros[i];
  }
  return peer->kernel.c_str();
} catch (const std::exception&) {
  return "!no kernel serves this call on this CPU";
}

bool peer_run(Peer* peer, int64_t count) try {
  for (int64_t i = 0; i < count; ++i) {
    peer->matmul.execute(peer->stream, peer->calls[peer->next++ % peer->calls.size()]);
  }
  peer->stream.wait();
  return true;
} catch (const std::exception&) {
  return false;
}

void peer_destroy(Peer* peer) { delete peer; }
