// Dense layers and experts, cut into tasks of (a block of tokens) x (a run of weight rows).
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "matmul.h"
#include "matmul_isa.h"

namespace stoker {
namespace {

constexpr int kBlockTokens = 96;  // their inputs stay in L2 while the weights stream past
constexpr int kUnitRows = 16;     // what `prepare` takes at a time
// More tasks even out the threads, but each is a contended claim and a cold start.
constexpr int64_t kTaskWeights = 1024 * 1024;
constexpr int64_t kTasksPerThread = 16;

// Tokens that meet the same slices of the same weights.
struct Group {
  const uint8_t* weights;
  int first, count, first_slice, slices;
};

// Inputs in a format's own form, one after another.
struct Inputs {
  Inputs(Scratch& scratch, const FormatKernels& format, int count, int slices, int cols)
      : slice_bytes(format.input_bytes(cols)),
        stride(round_up(slices * slice_bytes, 128) + 64),  // an odd number of lines spreads tokens over L1's sets
        data(scratch.take<uint8_t>(count * stride)) {}

  uint8_t* operator[](int index) const { return data + index * stride; }

  const size_t slice_bytes, stride;
  uint8_t* const data;
};

// Adds `whole` in pieces of a block of tokens at most.
void add_groups(std::vector<Group>& groups, Group whole) {
  const int size = ceil_div(whole.count, ceil_div(whole.count, kBlockTokens));
  for (int done = 0; done < whole.count; done += size)
    groups.push_back(
        {whole.weights, whole.first + done, std::min(size, whole.count - done), whole.first_slice, whole.slices});
}

// Calls body(group, first row, row count) for blocks that cover `rows` of every group, a row having `cols` in each
// of the group's slices. Each task is a long run of blocks, and each thread gets as many.
template <class Body>
void for_blocks(Cpu& cpu, const std::vector<Group>& groups, int rows, int cols, const Body& body) {
  const int64_t units = ceil_div(rows, kUnitRows), threads = cpu.pool.threads();
  int64_t total = 0;
  for (const Group& group : groups) total += units * group.slices;
  const int64_t rounds = total * kUnitRows * cols * groups[0].count / (threads * kTaskWeights);
  const int tasks = std::min<int64_t>(units * groups.size(), threads * std::clamp(rounds, int64_t{1}, kTasksPerThread));
  cpu.pool.run(tasks, [&](int task, int) {
    int64_t begin = task * total / tasks, end = (task + 1) * total / tasks;
    for (auto group = groups.begin(); end > 0; ++group) {
      const auto row_at = [&](int64_t at) {
        return std::clamp<int64_t>(ceil_div(at, group->slices) * kUnitRows, 0, rows);
      };
      if (begin < units * group->slices)
        for (int row = row_at(begin), last = row_at(end); row < last; row += kBlockRows)
          body(*group, row, std::min(kBlockRows, last - row));
      begin -= units * group->slices;
      end -= units * group->slices;
    }
  });
}

const FormatKernels& kernels_for(const Cpu& cpu, const Format* format) {
  const bool nvfp4 = format->codes.kind == Kind::kE2m1 && format->scales.size() == 2;
  if (!nvfp4 && format->codes.kind != Kind::kBf16) throw std::invalid_argument("No CPU kernel reads this format");
  return cpu.isa.matmul.formats[nvfp4];
}

float activate(const Activation& how, float gate, float up) {
  gate = std::min(gate, how.limit);
  return gate / (1 + std::exp(-how.steepness * gate)) * (std::clamp(up, -how.limit, how.limit) + how.up_shift);
}

}  // namespace

void embed(Cpu& cpu, const uint8_t* table, const Format* format, const int32_t* ids, const int32_t* sampled,
           float scale, float* out, int, int tokens, int hidden) {
  if (format->codes.kind != Kind::kBf16) throw std::invalid_argument("No CPU kernel reads this format");
  cpu.for_tokens(tokens, [&](int64_t token) {
    const int64_t id = ids[token] >= 0 ? ids[token] : sampled[-1 - ids[token]];
    for (int i = 0; i < hidden; ++i) out[token * hidden + i] = to_float(((const bf16*)table)[id * hidden + i]) * scale;
  });
}

void gated(Cpu& cpu, const bf16* x, const uint8_t* gate, const Format* gate_format, const uint8_t* up,
           const Format* up_format, const float* logits, int logit_stride, bf16* out, int tokens, int rows, int cols) {
  std::vector<float> gates(int64_t{tokens} * rows), ups(gates.size());
  linear(cpu, x, gate, gate_format, nullptr, 1, false, gates.data(), rows, tokens, rows, cols);
  linear(cpu, x, up, up_format, nullptr, 1, false, ups.data(), rows, tokens, rows, cols);
  for (size_t i = 0; i < gates.size(); ++i)
    out[i] = to_bf16(activate({INFINITY, 1, 0}, gates[i], ups[i]) /
                     (logits ? 1 + std::exp(-logits[i / rows * logit_stride]) : 1));
}

void linear(Cpu& cpu, const bf16* x, const uint8_t* matrix, const Format* format, const float* bias, float scale,
            bool accumulate, float* out, int out_stride, int tokens, int rows, int cols) {
  const FormatKernels& kernels = kernels_for(cpu, format);
  const Inputs inputs(cpu.first, kernels, tokens, 1, cols);
  cpu.for_tokens(tokens, [&](int64_t token) { kernels.prepare(x + token * cols, 0, cols, cols, inputs[token]); });

  std::vector<Group> groups;
  add_groups(groups, {matrix, 0, tokens, 0, 1});
  for_blocks(cpu, groups, rows, cols, [&](const Group& group, int row, int count) {
    const uint8_t* from[kBlockTokens];
    float products[kBlockTokens][kBlockRows];
    for (int t = 0; t < group.count; ++t) from[t] = inputs[group.first + t];
    kernels.multiply({matrix, 0, 1, rows, cols, row, count}, from, group.count, products[0]);
    for (int t = 0; t < group.count; ++t) {
      float* to = out + int64_t{group.first + t} * out_stride + row;
      for (int r = 0; r < count; ++r)
        to[r] = (accumulate ? to[r] : 0) + scale * (products[t][r] + (bias ? bias[row + r] : 0));
    }
  });
}

void experts(Cpu& cpu, const bf16* x, ExpertLayout layout, const uint8_t* memory, const int64_t* offsets,
             const int32_t* routes, const float* weights, bool weight_on_input, const Share* share, bf16* out,
             int tokens, int top_k) {
  const int hidden = layout.hidden, width = layout.slice_width;
  std::vector<std::pair<int32_t, int>> order;  // (slot, route)
  std::vector<int> busy_tokens;
  for (int route = 0; route < tokens * top_k; ++route) {
    const int32_t slot = routes[route];
    if (slot < 0) continue;
    order.emplace_back(slot, route);
    if (busy_tokens.empty() || busy_tokens.back() != route / top_k) busy_tokens.push_back(route / top_k);
  }
  if (order.empty()) return;
  std::sort(order.begin(), order.end());
  std::vector<Group> groups;
  for (size_t first = 0, end = 0; first < order.size(); first = end) {
    while (end < order.size() && order[end].first == order[first].first) ++end;
    const int32_t slot = order[first].first;
    const Share part = share && share->route == slot ? *share : Share{slot, 0, layout.slices};
    add_groups(groups, {memory + offsets[slot], int(first), int(end - first), part.first_slice,
                        part.end_slice - part.first_slice});
  }
  std::vector<Group> by_slice;
  for (const Group& group : groups)
    for (int i = 0; i < group.slices; ++i)
      by_slice.push_back({group.weights, group.first, group.count, group.first_slice + i, 1});

  const FormatKernels &gate_up = kernels_for(cpu, layout.gate), &down = kernels_for(cpu, layout.down);
  const Inputs inputs(cpu.first, gate_up, tokens, 1, hidden);
  const Inputs activations(cpu.second, down, order.size(), layout.slices, width);
  cpu.for_tokens(busy_tokens.size(), [&](int i) {
    gate_up.prepare(x + int64_t{busy_tokens[i]} * hidden, 0, hidden, hidden, inputs[busy_tokens[i]]);
  });

  for_blocks(cpu, by_slice, width, 2 * hidden, [&](const Group& group, int row, int count) {
    const int slice = group.first_slice;
    const uint8_t* from[kBlockTokens];
    float gate[kBlockTokens][kBlockRows], up[kBlockTokens][kBlockRows];
    for (int t = 0; t < group.count; ++t) from[t] = inputs[order[group.first + t].second / top_k];
    const uint8_t* data = group.weights + slice * layout.slice_bytes;
    gate_up.multiply({data, 0, 1, width, hidden, row, count}, from, group.count, gate[0]);
    gate_up.multiply({data + layout.up_offset, 0, 1, width, hidden, row, count}, from, group.count, up[0]);
    for (int t = 0; t < group.count; ++t) {
      bf16 activated[kBlockRows];
      const float scale = weight_on_input ? weights[order[group.first + t].second] : 1;
      const float* bias = layout.bias_offset ? (const float*)(data + layout.bias_offset) + row : nullptr;
      for (int r = 0; r < count; ++r)
        activated[r] = to_bf16(activate(layout.activation, gate[t][r] * scale + (bias ? bias[r] : 0),
                                        up[t][r] * scale + (bias ? bias[width + r] : 0)));
      down.prepare(activated, row, count, width, activations[group.first + t] + slice * activations.slice_bytes);
    }
  });

  for_blocks(cpu, groups, hidden, width, [&](const Group& group, int row, int count) {
    const uint8_t* from[kBlockTokens];
    float products[kBlockTokens][kBlockRows];
    for (int t = 0; t < group.count; ++t)
      from[t] = activations[group.first + t] + group.first_slice * activations.slice_bytes;
    const uint8_t* data = group.weights + group.first_slice * layout.slice_bytes + layout.down_offset;
    down.multiply({data, layout.slice_bytes, group.slices, hidden, width, row, count}, from, group.count, products[0]);
    for (int t = 0; t < group.count; ++t) {
      const int64_t route = order[group.first + t].second;
      const float weight = weight_on_input ? 1 : weights[route];
      const float* bias = (const float*)(data - layout.down_offset + layout.bias_offset) + 2 * width + row;
      for (int r = 0; r < count; ++r)
        out[route * hidden + row + r] = to_bf16(weight * (products[t][r] + (layout.bias_offset ? bias[r] : 0)));
    }
  });
}

}  // namespace stoker
