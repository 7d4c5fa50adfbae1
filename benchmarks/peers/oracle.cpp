// llama.cpp's token ids and logits for a GGUF file, which the tests of our reader call by ctypes.
#include <llama-cpp.h>
#include <llama.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <memory>

namespace {

void print_errors(ggml_log_level level, const char* text, void* /*user_data*/) {
  if (level == GGML_LOG_LEVEL_ERROR) {
    std::fputs(text, stderr);
  }
}

}  // namespace

extern "C" {

llama_model* oracle_open(const char* path, bool vocabulary_only) {
  llama_log_set(print_errors, nullptr);
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.vocab_only = vocabulary_only;
  return llama_model_load_from_file(path, params);
}

void oracle_close(llama_model* model) { llama_model_free(model); }

int oracle_tokenize(const llama_model* model, const char* text, int bytes, llama_token* tokens,
                    int capacity) {
  return llama_tokenize(llama_model_get_vocab(model), text, bytes, tokens, capacity,
                        /*add_special=*/true, /*parse_special=*/true);
}

// The last token's logits, with keys and values kept in fp32.
bool oracle_logits(llama_model* model, const llama_token* tokens, int count, uint32_t capacity,
                   float* logits) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = params.n_ubatch = capacity;
  params.n_threads = params.n_threads_batch = 1;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  const llama_context_ptr context(llama_init_from_model(model, params));
  if (!context) {
    return false;
  }
  const std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch(
      llama_batch_ext_init(context.get()), llama_batch_ext_free);
  for (llama_pos i = 0; i < count; ++i) {
    llama_batch_ext_add_token(batch.get(), 0, tokens[i]);
    llama_batch_ext_set_pos(batch.get(), i, &i);
  }
  llama_batch_ext_set_output_logits(batch.get(), count - 1, true);
  if (llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
    return false;
  }
  std::copy_n(llama_get_logits_ith(context.get(), -1),
              llama_vocab_n_tokens(llama_model_get_vocab(model)), logits);
  return true;
}
}
