// llama_logits MODEL THREADS: for each line of "count first id id ..." on stdin, writes the float32 logits after each
// token from position `first` on. llama.cpp's own programs either cannot take token ids or give only a few logits.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

enum { kMaxTokens = 512 };

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  llama_backend_init();
  struct llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = kMaxTokens;
  settings.n_threads = settings.n_threads_batch = atoi(argv[2]);
  struct llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;

  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  struct llama_batch batch = llama_batch_init(kMaxTokens, 0, 1);
  for (int first; scanf("%d %d", &batch.n_tokens, &first) == 2;) {
    if (batch.n_tokens > kMaxTokens) return 2;
    for (int i = 0; i < batch.n_tokens; ++i) {
      if (scanf("%d", &batch.token[i]) != 1) return 2;
      batch.pos[i] = i;
      batch.n_seq_id[i] = 1;
      batch.seq_id[i][0] = 0;
      batch.logits[i] = i >= first;
    }
    llama_memory_clear(llama_get_memory(context), true);
    if (llama_decode(context, batch)) return 1;
    for (int i = first; i < batch.n_tokens; ++i) {
      fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
    }
  }
  return 0;
}
