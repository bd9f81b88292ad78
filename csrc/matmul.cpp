// Dense layers and experts, cut into tasks of (a block of tokens) x (a run of weight rows).
#include <algorithm>
#include <vector>

#include "ops.h"

namespace stoker {
namespace {

constexpr int kBlockTokens = 96;  // their inputs stay in L2 while the weights stream past
constexpr int kUnitRows = 16;     // what `prepare` takes at a time
// More tasks even out the threads, but each is a contended claim and a cold start.
constexpr int64_t kTaskWeights = 1024 * 1024;
constexpr int64_t kTasksPerThread = 16;

// Tokens that meet the same weights.
struct Group {
  const uint8_t* weights;
  int first, count;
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

void add_groups(std::vector<Group>& groups, const uint8_t* weights, int first, int count) {
  const int size = ceil_div(count, ceil_div(count, kBlockTokens));
  for (int done = 0; done < count; done += size)
    groups.push_back({weights, first + done, std::min(size, count - done)});
}

// Calls body(group, slice, first row, row count) for blocks of rows that cover every slice for every group.
// Each task is a long run of rows, and each thread gets as many.
template <class Body>
void for_blocks(Cpu& cpu, const std::vector<Group>& groups, int slices, int rows, int cols, const Body& body) {
  const int64_t slice_units = ceil_div(rows, kUnitRows), units = groups.size() * slices * slice_units;
  const int64_t threads = cpu.pool.threads(), weights = units * kUnitRows * cols * groups[0].count;
  const int tasks =
      std::min(units, threads * std::clamp(weights / (threads * kTaskWeights), int64_t{1}, kTasksPerThread));
  cpu.pool.run(tasks, [&](int task, int) {
    for (int64_t unit = task * units / tasks, end = (task + 1) * units / tasks; unit < end;) {
      const int piece = unit / slice_units, row = unit % slice_units * kUnitRows;
      const int count = std::min<int64_t>({kBlockRows, rows - row, (end - unit) * kUnitRows});
      body(groups[piece / slices], piece % slices, row, count);
      unit += ceil_div(count, kUnitRows);
    }
  });
}

}  // namespace

void linear(Cpu& cpu, const bf16* x, const uint8_t* matrix, int format, const float* bias, float scale, bool accumulate,
            float* out, int out_stride, int tokens, int rows, int cols) {
  const FormatKernels& kernels = cpu.isa.formats[format];
  const Inputs inputs(cpu.first, kernels, tokens, 1, cols);
  cpu.for_tokens(tokens, [&](int64_t token) { kernels.prepare(x + token * cols, 0, cols, cols, inputs[token]); });

  std::vector<Group> groups;
  add_groups(groups, matrix, 0, tokens);
  for_blocks(cpu, groups, 1, rows, cols, [&](const Group& group, int, int row, int count) {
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
             const int32_t* routes, const float* weights, bool weight_on_input, bf16* out, int tokens, int top_k) {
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
    add_groups(groups, memory + offsets[order[first].first], first, end - first);
  }

  const FormatKernels &gate_up = cpu.isa.formats[layout.gate_up_format], &down = cpu.isa.formats[layout.down_format];
  const Inputs inputs(cpu.first, gate_up, tokens, 1, hidden);
  const Inputs activations(cpu.second, down, order.size(), layout.slices, width);
  cpu.for_tokens(busy_tokens.size(), [&](int i) {
    gate_up.prepare(x + int64_t{busy_tokens[i]} * hidden, 0, hidden, hidden, inputs[busy_tokens[i]]);
  });

  for_blocks(cpu, groups, layout.slices, width, 2 * hidden, [&](const Group& group, int slice, int row, int count) {
    const uint8_t* from[kBlockTokens];
    float gate[kBlockTokens][kBlockRows], up[kBlockTokens][kBlockRows];
    for (int t = 0; t < group.count; ++t) from[t] = inputs[order[group.first + t].second / top_k];
    const uint8_t* data = group.weights + slice * layout.slice_bytes;
    gate_up.multiply({data, 0, 1, width, hidden, row, count}, from, group.count, gate[0]);
    gate_up.multiply({data + layout.up_offset, 0, 1, width, hidden, row, count}, from, group.count, up[0]);
    for (int t = 0; t < group.count; ++t) {
      bf16 activated[kBlockRows];
      cpu.isa.swiglu(gate[t], up[t], weight_on_input ? weights[order[group.first + t].second] : 1, count, activated);
      down.prepare(activated, row, count, width, activations[group.first + t] + slice * activations.slice_bytes);
    }
  });

  for_blocks(cpu, groups, 1, hidden, layout.slices * width, [&](const Group& group, int, int row, int count) {
    const uint8_t* from[kBlockTokens];
    float products[kBlockTokens][kBlockRows];
    for (int t = 0; t < group.count; ++t) from[t] = activations[group.first + t];
    const WeightBlock block{
        group.weights + layout.down_offset, layout.slice_bytes, layout.slices, hidden, width, row, count};
    down.multiply(block, from, group.count, products[0]);
    for (int t = 0; t < group.count; ++t) {
      const int64_t route = order[group.first + t].second;
      const float weight = weight_on_input ? 1 : weights[route];
      for (int r = 0; r < count; ++r) out[route * hidden + row + r] = to_bf16(weight * products[t][r]);
    }
  });
}

}  // namespace stoker
