// Embeddings, dense layers and experts.
#include "matmul.h"

#include <cmath>
#include <utility>

#include "blocks.h"
#include "flatten.h"

namespace stoker {
namespace {

constexpr int kColdRows = 4;  // about as far ahead as the loops prefetch once they run

// Returns a matrix of the same shape and format at another address.
Matrix moved(Matrix matrix, const uint8_t* data, int slices = 1, int64_t slice_bytes = 0) {
  matrix.data = data;
  matrix.slices = slices;
  matrix.slice_bytes = slice_bytes;
  return matrix;
}

// Returns a callback for WorkerPool::when_idle that prefetches rows [row, end), a few at each call.
auto row_prefetcher(const Matrix& matrix, int row, int end) {
  return [=]() mutable {
    prefetch_planes(matrix, 0, row, row + kSingleTokenRows);
    return (row += kSingleTokenRows) < end;
  };
}

void scale_and_add(float* values, float scale, const float* bias, int count) {
  if (scale != 1)
    for (int i = 0; i < count; ++i) values[i] *= scale;
  if (bias)
    for (int i = 0; i < count; ++i) values[i] += bias[i];
}

}  // namespace

Format::Format(const Field& codes, int sign_bits, const std::vector<Field>& scales, const std::vector<Field>& offsets,
               bool zero_point, bool ordered)
    : FlatFormat(flatten(codes, sign_bits, scales, offsets, zero_point, ordered)) {}

void embed(Cpu& cpu, const uint8_t* table, const Format* format, int64_t stride, const int32_t* ids, float scale,
           float* out, int rows, int tokens, int hidden) {
  constexpr int kGrain = 4;  // so that a decode step never leaves the calling thread
  const Matrix matrix = matrix_of(*format, table, rows, hidden);
  const size_t work_floats = work_bytes(1, hidden) / sizeof(float), thread_floats = work_floats + round_up(hidden, 16);
  float* const memory = cpu.first.take<float>(cpu.pool.threads() * thread_floats);
  cpu.pool.run(ceil_div(tokens, kGrain), [&](int task, int thread) {
    float *work = memory + thread * thread_floats, *stored = work + work_floats;
    for (int64_t token = task * kGrain; token < std::min(tokens, (task + 1) * kGrain); ++token) {
      const int id = ids[token];
      const Matrix member = moved(matrix, table + id / rows * stride);
      float* to = out + token * hidden;
      cpu.isa.matmul.decode_row(member, id % rows, scale, format->ordered ? stored : to, work);
      if (format->ordered)
        for (int col = 0; col < hidden; ++col) to[column_order(member)[col]] = stored[col];
    }
  });
}

void linear(Cpu& cpu, const bf16* x, const uint8_t* data, const Format* format, const float* bias, float scale,
            bool accumulate, float* out, int out_stride, int tokens, int rows, int cols) {
  const Matrix matrix = matrix_of(*format, data, rows, cols);
  std::vector<Group> groups;
  add_groups(groups, {data, 0, tokens, 0, 1});
  Blocks(cpu, tokens, groups, 1, rows, cols).run([&](Multiplier& multiplier, const Group& group, int row, int count) {
    multiplier.prepare(group, [&](int64_t t) { return x + (group.first + t) * cols; }, matrix);
    const float* products = multiplier.multiply(0, matrix, row, count);
    for (int64_t t = 0; t < group.count; ++t, products += kBlockRows) {
      float* to = out + (group.first + t) * out_stride + row;
      for (int r = 0; r < count; ++r)
        to[r] = (accumulate ? to[r] : 0) + scale * (products[r] + (bias ? bias[row + r] : 0));
    }
  });
}

void stacked_linear(Cpu& cpu, const bf16* x, int x_step, const uint8_t* stack, const Format* format, int64_t stride,
                    uint16_t* out, int out_step, bool is_bf16, int tokens, int count, int rows, int cols) {
  const Matrix any = matrix_of(*format, stack, rows, cols);
  std::vector<Group> groups;
  for (int index = 0; index < count; ++index)
    add_groups(groups, {stack + index * stride, index * tokens, tokens, 0, 1});
  Blocks(cpu, tokens, groups, 1, rows, cols).run([&](Multiplier& multiplier, const Group& group, int row, int size) {
    const Matrix matrix = moved(any, group.weights);
    const auto index_of = [&](int64_t t) { return (group.first % tokens + t) * count + group.first / tokens; };
    multiplier.prepare(group, [&](int t) { return x + index_of(t) * x_step; }, matrix);
    const float* products = multiplier.multiply(0, matrix, row, size);
    for (int t = 0; t < group.count; ++t, products += kBlockRows)
      narrow(products, size, is_bf16, out + index_of(t) * out_step + row);
  });
}

void gated(Cpu& cpu, const bf16* x, const uint8_t* gate_data, const Format* gate_format, const uint8_t* up_data,
           const Format* up_format, Activation activation, const float* logits, int logit_stride, bf16* out, int tokens,
           int rows, int cols) {
  const Matrix gate = matrix_of(*gate_format, gate_data, rows, cols), up = matrix_of(*up_format, up_data, rows, cols);
  std::vector<Group> groups;
  add_groups(groups, {gate_data, 0, tokens, 0, 1});
  Blocks(cpu, tokens, groups, 2, rows, cols).run([&](Multiplier& multiplier, const Group& group, int row, int count) {
    multiplier.prepare(group, [&](int64_t t) { return x + (group.first + t) * cols; }, gate, &up);
    const float *gates = multiplier.multiply(0, gate, row, count), *ups = multiplier.multiply(1, up, row, count);
    for (int64_t token = group.first; token < group.first + group.count; ++token) {
      const float weight = logits ? 1 / (1 + std::exp(-logits[token * logit_stride])) : 1;
      cpu.isa.matmul.activate(activation, gates, ups, weight, count, out + token * rows + row);
      gates += kBlockRows, ups += kBlockRows;
    }
  });
}

void experts(Cpu& cpu, const bf16* x, ExpertLayout layout, const uint8_t* memory, const int64_t* offsets,
             const int32_t* routes, const float* weights, bool weight_on_input, const Share* share, bf16* out,
             int tokens, int top_k, Blocking blocking) {
  const int hidden = layout.hidden, width = layout.slice_width;
  std::vector<std::pair<int32_t, int>> order;  // (slot, route)
  for (int route = 0; route < tokens * top_k; ++route)
    if (routes[route] >= 0) order.emplace_back(routes[route], route);
  if (order.empty()) return;
  std::sort(order.begin(), order.end());
  std::vector<Group> groups;
  for (size_t first = 0, end = 0; first < order.size(); first = end) {
    while (end < order.size() && order[end].first == order[first].first) ++end;
    const int32_t slot = order[first].first;
    const Share part = share && share->route == slot ? *share : Share{slot, 0, layout.slices};
    const int slices = part.end_slice - part.first_slice;
    add_groups(groups, {memory + offsets[slot], int(first), int(end - first), part.first_slice, slices}, blocking);
  }
  std::vector<Group> by_slice;
  for (const Group& group : groups)
    for (int i = 0; i < group.slices; ++i)
      by_slice.push_back({group.weights, group.first, group.count, group.first_slice + i, 1});

  const Matrix any_gate = matrix_of(*layout.gate, nullptr, width, hidden);
  const Matrix any_up = matrix_of(*layout.up, nullptr, width, hidden);
  const Matrix any_down = matrix_of(*layout.down, nullptr, hidden, width);
  bf16* const activations = cpu.second.take<bf16>(order.size() * layout.slices * width);
  const auto activation_of = [&](const Group& group, int64_t t) {
    return activations + ((group.first + t) * layout.slices + group.first_slice) * width;
  };
  const auto bias_at = [&](const uint8_t* slice, int index) {
    return layout.bias_offset ? (const float*)(slice + layout.bias_offset) + index : nullptr;
  };

  const auto down_of = [&](const Group& group) {
    const uint8_t* slice = group.weights + group.first_slice * layout.slice_bytes;
    return moved(any_down, slice + layout.down_offset, group.slices, layout.slice_bytes);
  };
  const Blocks gate_up_blocks(cpu, tokens, by_slice, 2, width, hidden, blocking),
      down_blocks(cpu, tokens, groups, 1, hidden, width, blocking);

  // DRAM would be idle between the two matmuls, so a thread that is done prefetches its first rows of the second.
  const auto read_ahead = [&](int thread) {
    down_blocks.for_initial_runs(thread, [&, first = true](const Group& group, int row, int end) mutable {
      if (std::exchange(first, false)) cpu.pool.when_idle(thread, row_prefetcher(down_of(group), row, end));
    });
  };
  const auto gate_and_up = [&](Multiplier& multiplier, const Group& group, int row, int count) {
    const uint8_t* slice = group.weights + group.first_slice * layout.slice_bytes;
    const Matrix gate = moved(any_gate, slice), up = moved(any_up, slice + layout.up_offset);
    const auto x_of = [&](int t) { return x + int64_t{order[group.first + t].second / top_k} * hidden; };
    if (!multiplier.has(group))  // the weights are not in cache yet, and preparing the inputs can hide that
      for (const Matrix* matrix : {&gate, &up}) {
        prefetch_planes(*matrix, 0, row, row + kColdRows);
        prefetch_planes(*matrix, 1, row + kColdRows, row + kUnitRows);  // scales are read before any code
      }
    multiplier.prepare(group, x_of, gate, &up);
    float *gates = multiplier.multiply(0, gate, row, count), *ups = multiplier.multiply(1, up, row, count);
    for (int t = 0; t < group.count; ++t, gates += kBlockRows, ups += kBlockRows) {
      const float scale = weight_on_input ? weights[order[group.first + t].second] : 1;
      scale_and_add(gates, scale, bias_at(slice, row), count);
      scale_and_add(ups, scale, bias_at(slice, width + row), count);
      cpu.isa.matmul.activate(layout.activation, gates, ups, 1, count, activation_of(group, t) + row);
    }
  };

  gate_up_blocks.run(gate_and_up, read_ahead);

  down_blocks.run([&](Multiplier& multiplier, const Group& group, int row, int count) {
    const uint8_t* slice = group.weights + group.first_slice * layout.slice_bytes;
    const Matrix down = down_of(group);
    multiplier.prepare(group, [&](int t) { return activation_of(group, t); }, down);
    float* products = multiplier.multiply(0, down, row, count);
    for (int t = 0; t < group.count; ++t, products += kBlockRows) {
      const int64_t route = order[group.first + t].second;
      scale_and_add(products, 1, bias_at(slice, 2 * width + row), count);
      cpu.isa.matmul.narrow(products, weight_on_input ? 1 : weights[route], count, out + route * hidden + row);
    }
  });
}

}  // namespace stoker
