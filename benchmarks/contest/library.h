// The calls in which the two peers differ. Each is made as that peer's own llama-bench makes it,
// with its defaults. IK selects ik_llama.cpp.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "llama.h"
#ifndef IK
#include "ggml-cpu.h"
#endif

using Bytes = std::vector<uint8_t>;

struct Settings {
  const char* path;
  int threads;
  int context;
  ggml_type cache;
  std::map<std::string, bool> switches;  // By llama-bench's flags.
};

// Sizes in a saved sequence: what precedes the count of cells, a cell, and what follows the count
// of layers.
struct StateLayout {
  size_t preamble, cell, extra;
};

inline llama_context_params context_params(const Settings& settings) {
  llama_context_params params = llama_context_default_params();
  params.n_ctx = settings.context;
  params.n_batch = 2048;
  params.n_ubatch = 512;
  params.type_k = params.type_v = settings.cache;
  return params;
}

#ifdef IK

constexpr StateLayout kStateLayout{0, 8, 0};

inline llama_context* open_context(const Settings& settings) {
  llama_backend_init();
  llama_model_params weights = llama_model_default_params();
  weights.n_gpu_layers = 0;
  weights.mla = 3;
  weights.repack_tensors = settings.switches.at("-rtr");
  weights.merge_qkv = settings.switches.at("-mqkv");
  weights.merge_up_gate_exps = settings.switches.at("-muge");
  weights.type_k = weights.type_v = settings.cache;
  llama_model* model = llama_model_load_from_file(settings.path, weights);
  if (!model) return nullptr;
  llama_context_params params = context_params(settings);
  params.flash_attn = settings.switches.at("-fa");
  params.attn_max_batch = 0;
  params.only_active_experts = true;
  params.min_experts = -1;
  return llama_init_from_model(model, params);
}

inline int vocabulary(llama_context* context) { return llama_n_vocab(llama_get_model(context)); }

inline bool evaluate(llama_context* context, std::vector<llama_token>& tokens, int position) {
  const llama_batch batch = llama_batch_get_one(tokens.data(), tokens.size(), position, 0);
  return llama_decode(context, batch) == 0;
}

inline void trim(llama_context* context, int length) {
  llama_kv_cache_seq_rm(context, 0, length, -1);
}

inline Bytes save(llama_context* context) {
  Bytes state(llama_state_seq_get_size(context, 0, 0));
  llama_state_seq_get_data(context, state.data(), state.size(), 0, 0);
  return state;
}

inline size_t restore(llama_context* context, const Bytes& state) {
  return llama_state_seq_set_data(context, state.data(), state.size(), 0, 0);
}

inline int last_position(llama_context* context) { return llama_kv_cache_seq_pos_max(context, 0); }

#else

constexpr StateLayout kStateLayout{12, 12, 8};

inline llama_context* open_context(const Settings& settings) {
  ggml_backend_load_all();
  llama_backend_init();
  llama_model_params weights = llama_model_default_params();
  weights.n_gpu_layers = 0;
  weights.use_extra_bufts = settings.switches.at("--repack");
  llama_model* model = llama_model_load_from_file(settings.path, weights);
  if (!model) return nullptr;
  llama_context_params params = context_params(settings);
  params.flash_attn_type =
      settings.switches.at("-fa") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  params.swa_full = false;
  llama_context* context = llama_init_from_model(model, params);
  ggml_threadpool_params pool = ggml_threadpool_params_default(settings.threads);
  if (context) llama_attach_threadpool(context, ggml_threadpool_new(&pool), nullptr);
  return context;
}

inline int vocabulary(llama_context* context) {
  return llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
}

inline bool evaluate(llama_context* context, std::vector<llama_token>& tokens, int position) {
  static llama_batch_ext* batch = llama_batch_ext_init(context);
  llama_batch_ext_clear(batch);
  int index = 0;
  for (const llama_token token : tokens) {
    index = llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, index, &position);
    ++position;
  }
  llama_batch_ext_set_output_logits(batch, index, true);
  return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
}

inline void trim(llama_context* context, int length) {
  llama_memory_seq_rm(llama_get_memory(context), 0, length, -1);
}

inline Bytes save(llama_context* context) {
  Bytes state(llama_state_seq_get_size(context, 0));
  llama_state_seq_get_data(context, state.data(), state.size(), 0);
  return state;
}

inline size_t restore(llama_context* context, const Bytes& state) {
  return llama_state_seq_set_data(context, state.data(), state.size(), 0);
}

inline int last_position(llama_context* context) {
  return llama_memory_seq_pos_max(llama_get_memory(context), 0);
}

#endif
