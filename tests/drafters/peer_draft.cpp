// Has llama.cpp's own drafter make one draft, and prints its tokens and the scores behind them.
//
//   peer_draft TYPE TARGET HEAD LENGTH FORGOTTEN TOKEN...
//
// The first FORGOTTEN positions are taken out of the head's cache before it drafts.

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "speculative.h"

namespace {

struct Watch {
  std::string name;
  std::vector<float> values;
};

bool watch(ggml_tensor* tensor, bool asking, void* data) {
  auto& seen = *static_cast<Watch*>(data);
  if (seen.name != tensor->name) return !asking;
  if (!asking && ggml_nelements(tensor)) {
    const size_t start = seen.values.size();
    seen.values.resize(start + ggml_nelements(tensor));
    ggml_backend_tensor_get(tensor, &seen.values[start], 0, ggml_nbytes(tensor));
  }
  return true;
}

template <typename T>
T checked(T result, const char* what) {
  if (result) return result;
  std::fprintf(stderr, "llama.cpp failed to %s\n", what);
  std::exit(1);
}

}  // namespace

int main(int argc, char** argv) {
  const std::string type = argv[1];
  const bool mtp = type == "draft-mtp";
  llama_tokens prompt, drafted;
  for (int at = 6; at < argc; ++at) prompt.push_back(std::atoi(argv[at]));
  const llama_token last = prompt.back();
  prompt.pop_back();

  llama_backend_init();
  auto loading = llama_model_default_params();
  loading.load_mtp = mtp;
  auto options = llama_context_default_params();
  options.n_ctx = 256;
  options.n_threads = options.n_threads_batch = 1;
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  auto* model = checked(llama_model_load_from_file(argv[2], loading), "load the target");
  auto* target = checked(llama_init_from_model(model, options), "start the target");

  Watch seen{type == "draft-dflash2" ? "dflash2_lattice" : "result_output", {}};
  options.ctx_other = target;
  options.cb_eval = watch;
  options.cb_eval_user_data = &seen;
  if (mtp) options.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
  if (!mtp) model = checked(llama_model_load_from_file(argv[3], loading), "load the head");
  auto* head = checked(llama_init_from_model(model, options), "start the head");

  common_params_speculative settings;
  settings.types = {common_speculative_type_from_name(type)};
  settings.draft.ctx_tgt = target;
  settings.draft.ctx_dft = head;
  settings.draft.n_max = std::atoi(argv[4]);
  settings.draft.p_min = 0;
  settings.draft.backend_sampling = false;
  auto* drafter = checked(common_speculative_init(settings, 1), "make the drafter");

  common_batch batch(target);
  for (size_t at = 0; at < prompt.size(); ++at) batch.add(prompt[at], at, 0, true);
  checked(!llama_process(target, LLAMA_PROCESS_TYPE_DECODE, batch.get()), "read the prompt");
  checked(common_speculative_process(drafter, batch), "pass the prompt to the head");
  common_speculative_begin(drafter, 0, prompt);
  llama_memory_seq_rm(llama_get_memory(head), 0, 0, std::atoi(argv[5]));

  seen.values.clear();
  auto& ask = common_speculative_get_draft_params(drafter, 0);
  ask.drafting = true;
  ask.pos0 = prompt.size();
  ask.id_last = last;
  ask.prompt = &prompt;
  ask.result = &drafted;
  common_speculative_draft(drafter);

  for (const llama_token token : drafted) std::printf("%d ", token);
  std::printf("\n");
  for (const float value : seen.values) std::printf("%.9g ", value);
  std::printf("\n");
}
