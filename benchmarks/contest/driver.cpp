// Keeps a peer loaded at one depth, and times it on request as its llama-bench would.
//
//     driver MODEL THREADS CONTEXT CACHE DEPTH COMPUTED [FLAG 0|1]...
//
// It computes the cache's first COMPUTED tokens and repeats them up to DEPTH. Then it answers each
// line "prefill N" or "decode N" with the seconds taken, and trims the cache back to DEPTH.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "library.h"
#include "stretch.h"

namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// Random tokens, `batch` at a time, with logits for the last of each batch and no sampling.
void feed(llama_context* context, int position, int count, int batch) {
  const int ids = vocabulary(context);
  std::vector<llama_token> tokens;
  for (int done = 0; done < count; done += batch) {
    tokens.resize(std::min(batch, count - done));
    for (llama_token& token : tokens) token = std::rand() % ids;
    require(evaluate(context, tokens, position + done), "a batch failed");
    llama_synchronize(context);
  }
}

void fill(llama_context* context, int depth, int computed) {
  feed(context, 0, std::min(depth, computed), llama_n_batch(context));
  if (computed >= depth) return;
  const Bytes state = Stretch::of(save(context), depth);
  require(restore(context, state) == state.size() && last_position(context) == depth - 1,
          "it refused the lengthened cache; set --computed to the depth");
}

ggml_type cache_type(const std::string& name) {
  for (const ggml_type type : {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0})
    if (name == ggml_type_name(type)) return type;
  throw std::runtime_error("there is no cache type " + name);
}

void serve(int count, char** words) {
  require(count >= 7 && count % 2, "the arguments are not those in driver.cpp");
  // The libraries print to standard output too, so replies get a descriptor of their own.
  FILE* replies = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);

  Settings settings{words[1], std::stoi(words[2]), std::stoi(words[3]), cache_type(words[4]), {}};
  for (int at = 7; at < count; at += 2) settings.switches[words[at]] = std::stoi(words[at + 1]);
  llama_context* context = open_context(settings);
  require(context, "the model did not load");
  llama_set_n_threads(context, settings.threads, settings.threads);
  const int depth = std::stoi(words[5]);
  fill(context, depth, std::stoi(words[6]));

  std::string phase;
  for (int tokens; std::cin >> phase >> tokens;) {
    const auto started = std::chrono::steady_clock::now();
    feed(context, depth, tokens, phase == "decode" ? 1 : llama_n_batch(context));
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
    require(last_position(context) == depth + tokens - 1, "the cache has the wrong length");
    trim(context, depth);
    std::fprintf(replies, "%.9f\n", taken.count());
    std::fflush(replies);
  }
}

}  // namespace

int main(int count, char** words) {
  try {
    serve(count, words);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
