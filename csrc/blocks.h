// Cuts matmuls into tasks, each of which multiplies a block of tokens by a run of weight rows.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu.h"
#include "matmul.h"

namespace stoker {
namespace {

constexpr int kMostBlockTokens = 192;
// A single token's tasks have this many times fewer weights. Those of a few tokens have as many products as that.
constexpr int kSingleTokenDivisor = 16;
constexpr int kLeastTasksPerThread = 2;

// Tokens that are multiplied by the same slices of the same weights.
struct Group {
  const uint8_t* weights;
  int first, count, first_slice, slices;
};

// Appends `whole`, cut into pieces of at most one block of tokens.
void add_groups(std::vector<Group>& groups, Group whole, Blocking blocking = {}) {
  if (whole.count == 0) return;
  const int size = ceil_div(whole.count, ceil_div(whole.count, blocking.tokens));
  for (int done = 0; done < whole.count; done += size)
    groups.push_back(
        {whole.weights, whole.first + done, std::min(size, whole.count - done), whole.first_slice, whole.slices});
}

// Multiplies a block of tokens by one or two matrices, on one thread and in that thread's memory.
//
// Each thread prepares the inputs that it needs. That is faster than waiting while one thread does it for all, and lets
// every matrix have its own format and column order.
class Multiplier {
 public:
  static size_t bytes(int tokens, int slices, int cols) {
    return work_bytes(slices, cols) + 2 * (tokens * kBlockRows * sizeof(float) + inputs_bytes(tokens, slices, cols)) +
           round_up(tokens * cols * sizeof(bf16), 64);
  }

  Multiplier(const MatmulKernels& kernels, uint8_t* memory, int tokens, int slices, int cols)
      : kernels_(kernels),
        work_((float*)memory),
        products_((float*)(memory + work_bytes(slices, cols))),
        inputs_((uint8_t*)(products_ + 2 * tokens * kBlockRows)),
        side_bytes_(inputs_bytes(tokens, slices, cols)),
        tokens_(tokens) {}

  bool has(const Group& group) const { return group.first == prepared_; }

  // Prepares x_of(t) as the input of the group's token t, unless this group is already prepared.
  template <class Inputs>
  void prepare(const Group& group, const Inputs& x_of, const Matrix& first, const Matrix* second = nullptr) {
    if (has(group)) return;
    prepared_ = group.first;
    count_ = group.count;
    shared_ = !second || (second->format == first.format && !first.format->ordered);
    prepare_side(0, first, x_of);
    if (!shared_) prepare_side(1, *second, x_of);
  }

  // Returns the products with the first matrix (side 0) or the second, as [tokens, kBlockRows].
  float* multiply(int side, const Matrix& matrix, int row, int count) {
    float* out = products_ + side * tokens_ * kBlockRows;
    kernels_.multiply(matrix, row, count, inputs_ + (shared_ ? 0 : side * side_bytes_), count_, out, work_);
    return out;
  }

 private:
  template <class Inputs>
  void prepare_side(int side, const Matrix& matrix, const Inputs& x_of) {
    const bf16* x[kMostBlockTokens];
    for (int t = 0; t < count_; ++t) {
      x[t] = x_of(t);
      // Only down matrices have slices, and are not reordered.
      if (!matrix.format->ordered || matrix.slices > 1) continue;
      bf16* reordered = (bf16*)(inputs_ + 2 * side_bytes_) + t * matrix.cols;
      for (int col = 0; col < matrix.cols; ++col) reordered[col] = x[t][column_order(matrix)[col]];
      x[t] = reordered;
    }
    kernels_.prepare(matrix, x, count_, inputs_ + side * side_bytes_);
  }

  const MatmulKernels& kernels_;
  float *const work_, *const products_;
  uint8_t* const inputs_;
  const size_t side_bytes_;
  const int tokens_;
  int prepared_ = -1, count_ = 0;
  bool shared_ = true;
};

// The tasks that cover `rows` rows of every group. A row has `cols` columns per slice, in each of `matrices` matrices.
class Blocks {
 public:
  Blocks(Cpu& cpu, int step_tokens, const std::vector<Group>& groups, int matrices, int rows, int cols,
         Blocking blocking = {})
      : cpu_(cpu),
        kernels_(cpu.row_invariant && step_tokens <= kFewTokens ? cpu.isa.vector_matmul : cpu.isa.matmul),
        groups_(groups.data()),
        rows_(rows),
        cols_(cols),
        threads_(cpu.pool.threads()) {
    if (blocking.threads) threads_ = std::min(threads_, blocking.threads);
    int all_slices = 0;
    for (const Group& group : groups) {
      all_slices += group.slices;
      tokens_ = std::max(tokens_, group.count);
      slices_ = std::max(slices_, group.slices);
    }
    const int64_t row_weights = int64_t{matrices} * cols * slices_;
    const int64_t share = int64_t{matrices} * cols * all_slices * rows / (kLeastTasksPerThread * threads_);
    const int task_size = tokens_ == 1 || step_tokens <= kFewTokens ? tokens_ : kSingleTokenDivisor;
    const int64_t weights = std::min(int64_t{blocking.task_weights} * task_size / kSingleTokenDivisor, share);
    unit_rows_ = tokens_ == 1 ? kSingleTokenRows : kUnitRows;
    while (unit_rows_ < rows && 2 * unit_rows_ * row_weights <= weights) unit_rows_ *= 2;
    units_ = ceil_div(rows, unit_rows_);
    parts_ = units_ * all_slices;
  }

  // Calls body(group, first row, end row) for each run of rows that this thread is initially assigned.
  template <class Body>
  void for_initial_runs(int thread, Body body) const {
    for_runs(cpu_.pool.initial_tasks(tasks(), threads_, thread), body);
  }

  // Calls body(multiplier, group, first row, row count) for every block, and then(thread) after a thread's last.
  template <class Body, class Then>
  void run(const Body& body, const Then& then) const {
    const size_t thread_bytes = Multiplier::bytes(tokens_, slices_, cols_);
    uint8_t* const memory = cpu_.first.take<uint8_t>(cpu_.pool.threads() * thread_bytes);
    cpu_.pool.share(tasks(), threads_, [=, *this](WorkerPool::Claims& claims) {
      Multiplier multiplier(kernels_, memory + claims.thread * thread_bytes, tokens_, slices_, cols_);
      do {
        for_runs(claims.tasks, [&](const Group& group, int first, int end) {
          for (int row = first; row < end; row += kBlockRows)
            body(multiplier, group, row, std::min(kBlockRows, end - row));
        });
      } while (claims.next());
      then(claims.thread);
    });
  }

  template <class Body>
  void run(const Body& body) const {
    run(body, [](int) {});
  }

 private:
  int tasks() const { return parts_ ? ceil_div(parts_, slices_) : 0; }

  template <class Body>
  void for_runs(Tasks tasks, Body body) const {
    int begin = tasks.begin * slices_, end = std::min(tasks.end * slices_, parts_);
    for (const Group* group = groups_; end > 0; ++group) {
      const auto row_at = [&](int at) {
        return std::clamp<int64_t>(ceil_div(at, group->slices) * unit_rows_, 0, rows_);
      };
      if (begin < units_ * group->slices && row_at(begin) < row_at(end)) body(*group, row_at(begin), row_at(end));
      begin -= units_ * group->slices;
      end -= units_ * group->slices;
    }
  }

  Cpu& cpu_;
  const MatmulKernels& kernels_;
  const Group* const groups_;
  const int rows_, cols_;
  int threads_;
  int tokens_ = 0, slices_ = 0, unit_rows_, units_;  // a unit is `unit_rows_` rows, and each group has `units_` of them
  int parts_;                                        // a part is one slice of one unit, and a task has `slices_` parts
};

}  // namespace
}  // namespace stoker
