// Times llama.cpp on random tokens, and prints one JSON line for each cache setting.
// Each figure is the median of three runs, after one that is not timed.
//
//   llama_cpp_bench MODEL.gguf THREADS CPU_EXPERT_LAYERS UBATCH PROMPT,PROMPT,... [CACHE_MIB:CPU_SHARE ...]
//
// CPU_EXPERT_LAYERS, UBATCH, CACHE_MIB and CPU_SHARE are llama-server's --n-cpu-moe, --ubatch-size, --moe-cache-mib and
// --moe-cache-cpu-share. Each PROMPT is a length in tokens. Or it is NEW@CACHED, an agent's turn: three prompts of NEW
// tokens, each with its answer, are timed one after another, and follow CACHED tokens and a turn that is not timed.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"

constexpr int kBatch = 8192, kAnswer = 128;

static std::mt19937 generator;

// Times `steps` calls of llama_decode, each with this many random tokens.
static double seconds(llama_context* context, int steps, int tokens) {
    std::vector<llama_token> ids(tokens);
    const auto began = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; ++step) {
        for (auto& id : ids) id = 100 + generator() % 39900;
        if (llama_decode(context, llama_batch_get_one(ids.data(), tokens))) exit(1);
        llama_get_logits_ith(context, -1);
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

template <class Run>
static double median(llama_context* context, Run run) {
    double times[4];
    for (double& time : times) {
        llama_memory_clear(llama_get_memory(context), true);
        time = run();
    }
    std::sort(times + 1, times + 4);
    return times[2];
}

// Prints the medians of the first token's milliseconds and of decode's tokens per second.
static void print_turn(llama_context* context, int tokens, int cached) {
    llama_memory_clear(llama_get_memory(context), true);
    for (int left = cached; left > 0; left -= kBatch) seconds(context, 1, std::min(left, kBatch));
    double first[4], decode[4];
    for (int turn = 0; turn < 4; ++turn) {
        first[turn] = seconds(context, 1, tokens);
        decode[turn] = seconds(context, kAnswer, 1);
    }
    std::sort(first + 1, first + 4);
    std::sort(decode + 1, decode + 4);
    printf("[%.0f, %.1f]", first[2] * 1e3, kAnswer / decode[2]);
}

int main(int argc, char** argv) {
    if (argc < 6) {
        fprintf(stderr, "usage: %s MODEL.gguf THREADS CPU_EXPERT_LAYERS UBATCH PROMPT,... [CACHE_MIB:CPU_SHARE ...]\n",
                argv[0]);
        return 2;
    }
    const int threads = atoi(argv[2]), layers = atoi(argv[3]);
    std::string pattern = "blk\\.(none";
    for (int layer = 0; layer < layers; ++layer) pattern += "|" + std::to_string(layer);
    pattern += ")\\.ffn_(up|down|gate|gate_up)_exps";
    const llama_model_tensor_buft_override on_cpu[] = {{pattern.c_str(), ggml_backend_cpu_buffer_type()}, {nullptr, nullptr}};

    llama_backend_init();
    auto loading = llama_model_default_params();
    loading.tensor_buft_overrides = on_cpu;
    loading.load_mode = LLAMA_LOAD_MODE_NONE;  // pinned memory, which is faster for prompts than a mapped file
    llama_model* model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;
    auto pool_settings = ggml_threadpool_params_default(threads);
    ggml_threadpool* pool = ggml_threadpool_new(&pool_settings);

    std::vector<std::string> caches(argv + 6, argv + argc);
    if (caches.empty()) caches = {"0:0"};
    for (const auto& cache : caches) {
        auto settings = llama_context_default_params();
        settings.n_ctx = strchr(argv[5], '@') ? 65536 : kBatch;
        settings.n_batch = kBatch;
        settings.n_ubatch = atoi(argv[4]);
        settings.n_outputs_max = 1;
        settings.n_threads = settings.n_threads_batch = threads;
        settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        settings.moe_cache_size = std::stoul(cache) << 20;
        settings.moe_cache_cpu_share = std::stof(cache.substr(cache.find(':') + 1));
        llama_context* context = llama_init_from_model(model, settings);
        if (!context) return 1;
        llama_attach_threadpool(context, pool, nullptr);

        const double decode = median(context, [&] { return seconds(context, 1, 128), seconds(context, kAnswer, 1); });
        printf("{\"cpu_layers\": %d, \"cache\": \"%s\", \"tok_s\": %.1f, \"ttft_ms\": {", layers, cache.c_str(), kAnswer / decode);
        std::istringstream prompts(argv[5]);
        for (std::string tokens; std::getline(prompts, tokens, ',');) {
            printf("\"%s\": ", tokens.c_str());
            if (const auto at = tokens.find('@'); at != tokens.npos) {
                print_turn(context, std::stoi(tokens), std::stoi(tokens.substr(at + 1)));
            } else {
                printf("%.0f", 1e3 * median(context, [&] { return seconds(context, 1, std::stoi(tokens)); }));
            }
            printf(prompts.eof() ? "" : ", ");
        }
        puts("}}");
        fflush(stdout);
        llama_free(context);
    }
}
