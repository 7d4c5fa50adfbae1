// ggml's mul_mat, with weights placed as llama.cpp places them. `type` is a ggml type name, after
// "plain " for weights that are not to be repacked. `codes` holds rows of its blocks (scales
// included), and x is fp32.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>
#include <strings.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "peer.h"

struct Peer {
  ggml_context_ptr weight_context;
  ggml_backend_buffer_ptr buffer;
  std::vector<ggml_tensor*> weights;
  ggml_context_ptr call_context;
  std::vector<ggml_tensor*> products;
  ggml_cgraph* graph = nullptr;
  ggml_cplan plan{};
  std::vector<uint8_t> scratch;
  bool may_repack = true;
  size_t next = 0;
  std::string kernel;
};

namespace {

// As in a model, one graph holds many products, so that threads start once for all of them.
constexpr int kGraphNodes = 1024;

ggml_context_ptr make_context(size_t tensors) {
  const size_t size = (tensors * ggml_tensor_overhead()) + ggml_graph_overhead();
  return ggml_context_ptr(ggml_init({size, nullptr, /*no_alloc=*/true}));
}

ggml_backend_dev_t cpu_device() { return ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0); }

// The first extra buffer type (AMX, repacked) that can multiply this weight, or the plain one.
ggml_backend_buffer_type_t best_buffer_type(ggml_type type, int64_t n, int64_t k) {
  const auto extra_types =
      reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(ggml_backend_reg_get_proc_address(
          ggml_backend_cpu_reg(), "ggml_backend_dev_get_extra_bufts"));
  for (auto* extra = extra_types(cpu_device()); extra != nullptr && *extra != nullptr; ++extra) {
    const ggml_context_ptr context = make_context(3);
    const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(*extra, 0));
    ggml_tensor* weight = ggml_new_tensor_2d(context.get(), type, k, n);
    weight->buffer = empty.get();
    ggml_tensor* x = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, k, 512);
    if (ggml_backend_dev_supports_op(cpu_device(), ggml_mul_mat(context.get(), weight, x))) {
      return *extra;
    }
  }
  return ggml_backend_cpu_buffer_type();
}

std::string kernel_name(const Peer& peer) {
  const ggml_type type = peer.weights.front()->type;
  const bool plain =
      ggml_backend_buffer_get_type(peer.buffer.get()) == ggml_backend_cpu_buffer_type();
  const int64_t* sizes = peer.weights.front()->ne;
  if (!peer.may_repack &&
      best_buffer_type(type, sizes[1], sizes[0]) == ggml_backend_cpu_buffer_type()) {
    return "!this type is never repacked here, so `ggml` is plain";
  }
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    if (ggml_cpu_has_avx2() == 0) return "!ggml was built without AVX2";
    for (const ggml_type repacked :
         {GGML_TYPE_Q4_0, GGML_TYPE_Q4_K, GGML_TYPE_IQ4_NL, GGML_TYPE_MXFP4}) {
      if (plain && peer.may_repack && type == repacked) return "!ggml did not repack the weight";
    }
  }
  if (__builtin_cpu_supports("avx512f") && ggml_cpu_has_avx512() == 0) {
    return "!ggml was built without AVX-512";
  }
#endif
  if (plain && ggml_cpu_has_llamafile() == 0) return "!ggml was built without llamafile's GEMM";
  return std::string(ggml_type_name(type)) + " in " + ggml_backend_buffer_name(peer.buffer.get());
}

}  // namespace

const char* peer_version() { return ggml_version(); }

Peer* peer_create(const char* type, int64_t n, int64_t k, int64_t /*group_size*/, const void* codes,
                  const void* /*scales*/, const void* /*zeros*/, int copies) {
  ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  const std::string_view prefix = "plain ";
  const bool may_repack = std::string_view(type).rfind(prefix, 0) != 0;
  if (!may_repack) type += prefix.size();
  for (int id = 0; id < GGML_TYPE_COUNT; ++id) {
    const auto known = static_cast<ggml_type>(id);
    const char* name = ggml_type_name(known);
    if (name == nullptr || strcasecmp(type, name) != 0) continue;
    auto peer = std::make_unique<Peer>();
    peer->weight_context = make_context(copies);
    for (int i = 0; i < copies; ++i) {
      peer->weights.push_back(ggml_new_tensor_2d(peer->weight_context.get(), known, k, n));
    }
    peer->may_repack = may_repack;
    auto* place = may_repack ? best_buffer_type(known, n, k) : ggml_backend_cpu_buffer_type();
    peer->buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(peer->weight_context.get(), place));
    if (!peer->buffer) return nullptr;
    ggml_backend_buffer_set_usage(peer->buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (ggml_tensor* w : peer->weights) ggml_backend_tensor_set(w, codes, 0, ggml_nbytes(w));
    return peer.release();
  }
  return nullptr;
}

const char* peer_bind(Peer* peer, const char* dtype, int64_t m, void* x, void* y, int threads) {
  if (std::string(dtype) != "fp32") return "!ggml takes fp32 x";
  peer->call_context = make_context(peer->weights.size() + 1);
  ggml_context* context = peer->call_context.get();
  ggml_tensor* input = ggml_new_tensor_2d(context, GGML_TYPE_F32, peer->weights.front()->ne[0], m);
  input->data = x;
  peer->graph = ggml_new_graph(context);
  peer->products.clear();
  for (ggml_tensor* weight : peer->weights) {
    ggml_tensor* product = ggml_mul_mat(context, weight, input);
    product->data = y;
    // This marks the node as one to compute.
    ggml_graph_clear(peer->graph);
    ggml_build_forward_expand(peer->graph, product);
    peer->products.push_back(product);
  }
  peer->plan = ggml_graph_plan(peer->graph, threads, nullptr);
  peer->scratch.resize(peer->plan.work_size);
  peer->plan.work_data = peer->scratch.data();
  peer->kernel = kernel_name(*peer);
  return peer->kernel.c_str();
}

bool peer_run(Peer* peer, int64_t count) {
  for (; count > 0; count -= kGraphNodes) {
    ggml_graph_clear(peer->graph);
    for (int64_t i = 0; i < std::min<int64_t>(count, kGraphNodes); ++i) {
      ggml_graph_add_node(peer->graph, peer->products[peer->next++ % peer->products.size()]);
    }
    if (ggml_graph_compute(peer->graph, &peer->plan) != GGML_STATUS_SUCCESS) return false;
  }
  return true;
}

void peer_destroy(Peer* peer) { delete peer; }
