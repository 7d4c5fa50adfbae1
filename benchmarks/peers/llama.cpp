// Sequences through a GGUF model in llama.cpp, for `woqgemm bench --model` to call by ctypes.
#include <ggml-cpu.h>
#include <llama-cpp.h>
#include <llama.h>

#include <cstdint>
#include <cstdio>
#include <memory>

struct Sequences {
  llama_model_ptr model;
  llama_context_ptr context;
  std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch{nullptr,
                                                                          llama_batch_ext_free};
};

namespace {

void print_errors(ggml_log_level level, const char* text, void* /*user_data*/) {
  if (level == GGML_LOG_LEVEL_ERROR) {
    std::fputs(text, stderr);
  }
}

}  // namespace

extern "C" {

bool sequences_have_vector_kernels() {
#ifdef __x86_64__
  return !__builtin_cpu_supports("avx2") || ggml_cpu_has_avx2() != 0;
#else
  return true;
#endif
}

// Each of `count` sequences has room for `capacity` tokens. Gives null if the model does not load.
// All that is not given is llama.cpp's default.
Sequences* sequences_create(const char* path, uint32_t count, uint32_t capacity, int threads,
                            bool flash_attention, bool repack) {
  llama_log_set(print_errors, nullptr);
  llama_backend_init();
  auto sequences = std::make_unique<Sequences>();
  llama_model_params loading = llama_model_default_params();
  loading.use_extra_bufts = repack;
  sequences->model.reset(llama_model_load_from_file(path, loading));
  if (!sequences->model) {
    return nullptr;
  }
  llama_context_params params = llama_context_default_params();
  params.n_seq_max = count;
  params.n_ctx = params.n_batch = count * capacity;
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  sequences->context.reset(llama_init_from_model(sequences->model.get(), params));
  if (!sequences->context) {
    return nullptr;
  }
  sequences->batch.reset(llama_batch_ext_init(sequences->context.get()));
  return sequences.release();
}

// Adds `length` tokens to each of the first `count` sequences, from position `start` on; 0 starts
// anew. Gives a row of logits for each one's last token, or null.
const float* sequences_add(Sequences* sequences, const llama_token* tokens, int count, int length,
                           int start) {
  llama_context* context = sequences->context.get();
  llama_batch_ext* batch = sequences->batch.get();
  if (start == 0) {
    llama_memory_clear(llama_get_memory(context), /*data=*/false);
  }
  llama_batch_ext_clear(batch);
  for (int i = 0; i < count * length; ++i) {
    const llama_pos position = start + i % length;
    if (llama_batch_ext_add_token(batch, i / length, tokens[i]) != i ||
        !llama_batch_ext_set_pos(batch, i, &position)) {
      return nullptr;
    }
    llama_batch_ext_set_output_logits(batch, i, i % length == length - 1);
  }
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) != 0) {
    return nullptr;
  }
  return llama_get_logits(context);
}
}
