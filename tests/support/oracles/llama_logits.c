// llama_logits MODEL THREADS SCORES: runs token ids through llama.cpp, with experts that the caller has chosen.
// llama.cpp's own programs either cannot take token ids or give only a few logits.
//
// Each sequence on stdin is "count first", then `count` token ids, then for each MoE layer the experts of each token.
// The float32 logits after each token from position `first` on go to stdout. The file SCORES gets the scores by which
// llama.cpp's routers would have chosen, as float32 [layers, count, experts] for each sequence.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMaxTokens = 512, kMaxExperts = 64 };

static struct llama_batch batch;
static FILE* scores_file;

// llama.cpp names a tensor after its role and its layer. A view of it has more words after those.
static bool has_role(const struct ggml_tensor* tensor, const char* role) {
  const size_t length = strlen(role);
  return !strncmp(tensor->name, role, length) && tensor->name[length] == '-' && !strchr(tensor->name, ' ');
}

// Called for each node of the graph: first to `ask` whether we want to see it, and if so again once it is computed.
static bool force_routes(struct ggml_tensor* tensor, bool ask, void* unused) {
  static float scores[kMaxTokens * kMaxExperts];
  static int64_t experts;
  const bool is_scores = has_role(tensor, "ffn_moe_probs") || has_role(tensor, "ffn_moe_probs_biased");
  if (ask) return is_scores || has_role(tensor, "ffn_moe_topk");

  // The last layer runs only the tokens whose logits are wanted. The others get scores of zero.
  const int64_t skipped = batch.n_tokens - tensor->ne[1];
  if (is_scores) {
    if ((experts = tensor->ne[0]) > kMaxExperts) exit(2);
    memset(scores, 0, sizeof scores);
    memcpy(scores + skipped * experts, tensor->data, tensor->ne[1] * experts * sizeof(float));
    return true;
  }
  fwrite(scores, sizeof(float), batch.n_tokens * experts, scores_file);
  for (int token = 0; token < batch.n_tokens; ++token) {
    for (int rank = 0, expert; rank < tensor->ne[0]; ++rank) {
      if (scanf("%d", &expert) != 1) exit(2);
      if (token >= skipped) ((int32_t*)((char*)tensor->data + (token - skipped) * tensor->nb[1]))[rank] = expert;
    }
  }
  return true;
}

int main(int argc, char** argv) {
  if (argc != 4 || !(scores_file = fopen(argv[3], "wb"))) return 2;
  llama_backend_init();
  struct llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  struct llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = kMaxTokens;
  settings.n_threads = settings.n_threads_batch = atoi(argv[2]);
  settings.cb_eval = force_routes;
  struct llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;

  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  batch = llama_batch_init(kMaxTokens, 0, 1);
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
