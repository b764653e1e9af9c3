// What llama.cpp makes of one picture, for peer_encoders.py. It writes float32 to standard output:
// the picture's rows, and then the logits after the prompt.
//
// peer_encoder MODEL MMPROJ WIDTH HEIGHT PROMPT < RGB_BYTES

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "llama.h"
#include "mtmd-helper.h"
#include "mtmd.h"

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  const int width = std::atoi(argv[3]), height = std::atoi(argv[4]);
  std::vector<unsigned char> pixels(size_t{3} * width * height);
  if (std::fread(pixels.data(), 1, pixels.size(), stdin) != pixels.size()) return 2;

  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params text = llama_context_default_params();
  text.n_ctx = 2048;
  text.n_threads = text.n_threads_batch = 1;
  text.type_k = text.type_v = GGML_TYPE_F32;
  mtmd_context_params vision = mtmd_context_params_default();
  vision.n_threads = 1;
  vision.warmup = false;
  // Flash attention would round keys and values to halves.
  text.flash_attn_type = vision.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, text);
  mtmd_context* encoder = mtmd_init_from_file(argv[2], model, vision);
  if (!context || !encoder) return 1;

  const mtmd_bitmap* bitmap = mtmd_bitmap_init(width, height, pixels.data());
  const mtmd_input_text prompt{argv[5], std::strlen(argv[5]), false, true};
  mtmd_input_chunks* chunks = mtmd_input_chunks_init();
  if (mtmd_tokenize(encoder, chunks, &prompt, &bitmap, 1)) return 1;
  llama_pos past = 0;
  for (size_t at = 0; at < mtmd_input_chunks_size(chunks); ++at) {
    const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks, at);
    if (mtmd_helper_eval_chunk_single(encoder, context, chunk, past, 0, 512, true, &past)) return 1;
    if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
    const size_t count = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd(model);
    std::fwrite(mtmd_get_output_embd(encoder), sizeof(float), count, stdout);
  }
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::fwrite(llama_get_logits_ith(context, -1), sizeof(float), vocabulary, stdout);
}
