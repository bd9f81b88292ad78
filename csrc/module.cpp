// The Python module. Tensors arrive as addresses, so nothing here is linked against PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <optional>
#include <utility>

#include "cache.h"
#include "file_rows.h"
#include "mailbox.h"
#include "simulator.h"
#include "repack.h"

namespace nb = nanobind;
using namespace stoker;

namespace {

// Recorded calls, replayed with no Python in between.
struct Graph {
  std::vector<std::function<void(Cpu&)>> calls;
};

// Runs ops, or records them between begin_capture and end_capture.
struct Runner {
  Runner(const Isa& isa, int threads) : cpu(isa, threads, &heartbeat) {}

  alignas(64) std::atomic<int32_t> heartbeat{0};
  Cpu cpu;
  std::optional<Graph> capture;
};

template <class T>
using Wire = std::conditional_t<std::is_pointer_v<T> && !std::is_same_v<T, const Format*>, uintptr_t, T>;

template <class... Args>
void define_op(nb::class_<Runner>& runner, const char* name, void (*op)(Cpu&, Args...)) {
  runner.def(name, [op](Runner& self, Wire<Args>... args) {
    const auto call = [=](Cpu& cpu) { op(cpu, (Args)args...); };
    if (self.capture) {
      self.capture->calls.push_back(call);
    } else {
      nb::gil_scoped_release unlocked;
      call(self.cpu);
    }
  });
}

const Isa& find_isa(const std::string& name) {
  for (const Isa* const* isa = supported_isas(); *isa; ++isa)
    if (name == (*isa)->name) return **isa;
  throw std::invalid_argument("This processor cannot run the " + name + " kernels");
}

template <class T>
using Array = const nb::ndarray<T, nb::c_contig>&;

Routing routing(Array<const int16_t> ids, Array<const int64_t> steps, int experts) {
  return {ids.data(), steps.data(), int64_t(ids.shape(0)), int64_t(ids.shape(1)), int64_t(ids.shape(2)), experts};
}

}  // namespace

void define_ram_cache(nb::module_& module);  // in ram_cache_module.cpp

NB_MODULE(_native, module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  // An engine may still be open when the interpreter exits.
  nb::set_leak_warnings(false);

  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa* const* isa = supported_isas(); *isa; ++isa) names.push_back((*isa)->name);
    return names;
  });
  module.def(
      "repack",
      [](uintptr_t blocks, int64_t count, int block_bytes, uintptr_t flips, uintptr_t moves, int move_count,
         uintptr_t planes, int plane_count) {
        repack((uint8_t*)blocks, count, block_bytes, (uint8_t*)flips, (BitMove*)moves, move_count,
               (RepackedPlane*)planes, plane_count);
      },
      Unlocked());

  nb::class_<FileRows>(module, "FileRows")
      .def(nb::init<int, int64_t, int64_t>())
      .def(
          "announce", [](FileRows& self, Array<const int64_t> rows) { self.announce(rows.data(), rows.size()); },
          Unlocked())
      .def(
          "read",
          [](FileRows& self, Array<const int64_t> rows, Array<uint8_t> out) {
            return self.read(rows.data(), rows.size(), out.data());
          },
          Unlocked());

  nb::class_<Field>(module, "Field").def(nb::init<int, int, int, int, float, float, std::vector<int8_t>>());
  nb::class_<Format>(module, "Format").def(nb::init<Field, int, std::vector<Field>, std::vector<Field>, bool, bool>());
  nb::class_<Activation>(module, "Activation").def(nb::init<float, float, float, float>());
  nb::class_<ExpertLayout>(module, "ExpertLayout")
      .def(nb::init<int, int, int, const Format*, const Format*, const Format*, int64_t, int64_t, int64_t, int64_t,
                    Activation>());
  nb::class_<Blocking>(module, "Blocking").def(nb::init<int, int, int>());
  nb::class_<KvLayer>(module, "KvLayer").def(nb::init<uintptr_t, uintptr_t, int, int, int, int, bool, bool, int>());
  nb::class_<NormRope>(module, "NormRope").def(nb::init<int, uintptr_t, float, uintptr_t, int, float, int, bool>());
  nb::class_<DeltaShape>(module, "DeltaShape").def(nb::init<int, int, int, int, int, bool, bool>());
  nb::class_<Graph>(module, "Graph");

  nb::class_<Runner> runner(module, "Runner");
  runner
      .def("__init__",
           [](Runner* self, const std::string& isa, int threads) { new (self) Runner(find_isa(isa), threads); })
      .def("heartbeat", [](Runner& self) { return self.heartbeat.load(); })
      .def("begin_capture", [](Runner& self) { self.capture.emplace(); })
      .def("end_capture", [](Runner& self) { return std::exchange(self.capture, std::nullopt).value(); })
      .def(
          "replay",
          [](Runner& self, const Graph& graph) {
            for (const auto& call : graph.calls) call(self.cpu);
          },
          Unlocked());
  define_op(runner, "read_memory", read_memory);
  define_op(runner, "resolve_batch", resolve_batch);
  define_op(runner, "embed", embed);
  define_op(runner, "rms_norm", rms_norm);
  define_op(runner, "add_normed", add_normed);
  define_op(runner, "route", route);
  define_op(runner, "route_scored", route_scored);
  define_op(runner, "combine", combine);
  define_op(runner, "linear", linear);
  define_op(runner, "stacked_linear", stacked_linear);
  define_op(runner, "gated", gated);
  define_op(runner, "experts", experts);
  define_op(runner, "rope_store", rope_store);
  define_op(runner, "attention", attention);
  define_op(runner, "norm_rope", norm_rope);
  define_op(runner, "store", store);
  define_op(runner, "blend_streams", blend_streams);
  define_op(runner, "squeeze_streams", squeeze_streams);
  define_op(runner, "gate_streams", gate_streams);
  define_op(runner, "update_streams", update_streams);
  define_op(runner, "delta_net", delta_net);
  define_op(runner, "assign", assign);
  define_op(runner, "fetch", fetch);
  define_op(runner, "promote", promote);
  define_op(runner, "add_clock", add_clock);
  define_op(runner, "post", post);
  define_op(runner, "await_answer", await_answer);

  nb::class_<Worker>(module, "Worker")
      .def("__init__",
           [](Worker* self, const std::string& isa, int threads, uintptr_t control, uintptr_t x, uintptr_t routes,
              uintptr_t weights, uintptr_t out, int top_k, uintptr_t bank, uintptr_t offsets, int experts,
              std::vector<ExpertLayout> layouts) {
             const Mailbox box{(Control*)control, (bf16*)x, (int32_t*)routes, (float*)weights, (bf16*)out, top_k};
             new (self)
                 Worker(find_isa(isa), threads, box, (uint8_t*)bank, (int64_t*)offsets, experts, std::move(layouts));
           })
      .def("work",
           [](Worker& self) {
             const Work sums = self.work();
             return nb::make_tuple(sums.seconds, sums.bytes, sums.posts, sums.short_seconds, sums.short_bytes,
                                   sums.bytes_squared, sums.byte_seconds, sums.token_bytes);
           })
      .def("copy_through",
           [](Worker& self, uintptr_t memory, int64_t slot_bytes) { self.copy_through({(uint8_t*)memory, slot_bytes}); })
      .def("wake", &Worker::wake)
      .def("stop", &Worker::stop, Unlocked());

  nb::class_<MailboxWatchdog>(module, "MailboxWatchdog")
      .def("__init__", [](MailboxWatchdog* self, uintptr_t control,
                          double patience_seconds) { new (self) MailboxWatchdog((Control*)control, patience_seconds); })
      .def("stop", &MailboxWatchdog::stop, Unlocked());

  define_ram_cache(module);

  nb::class_<SimulatedCache>(module, "SimulatedCache")
      .def(nb::init<int, int, int, std::vector<int32_t>, std::vector<int32_t>>())
      .def(
          "run",
          [](SimulatedCache& self, Array<const int16_t> ids, Array<const int64_t> steps, int experts,
             Array<const int64_t> next_uses,
             Array<bool> missed) { self.run(routing(ids, steps, experts), next_uses.data(), missed.data()); },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), Unlocked());
  module.def(
      "mark_distinct",
      [](Array<const int16_t> ids, Array<const int64_t> steps, int experts, Array<bool> distinct) {
        mark_distinct(routing(ids, steps, experts), distinct.data());
      },
      Unlocked());
  module.def(
      "find_next_uses",
      [](Array<const int16_t> ids, Array<const int64_t> steps, int experts, int64_t first_token,
         Array<int64_t> upcoming, Array<int64_t> next_uses) {
        find_next_uses(routing(ids, steps, experts), first_token, upcoming.data(), next_uses.data());
      },
      Unlocked());
}
