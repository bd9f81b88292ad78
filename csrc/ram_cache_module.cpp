// The Python bindings of the RAM cache and its read queue.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ram_cache.h"

namespace nb = nanobind;
using namespace stoker;

void define_ram_cache(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<ReadQueue>(module, "ReadQueue")
      .def(nb::init<double>())
      .def(
          "take",
          [](ReadQueue& self) -> std::optional<std::tuple<int, int, int, int>> {
            const std::optional<Read> read = self.take();
            if (!read) return std::nullopt;
            return std::tuple(read->layer, read->expert, read->slot, read->part);
          },
          Unlocked())
      .def("finish", &ReadQueue::finish)
      .def("close", &ReadQueue::close)
      .def("stalled", &ReadQueue::stalled);

  nb::class_<RamCache>(module, "RamCache")
      .def(
          "__init__",
          [](RamCache* self, ReadQueue& reads, uintptr_t control, int experts, std::vector<int> fitting,
             std::vector<int> parts, std::vector<int64_t> offsets, int64_t blank_offset, int64_t first_address,
             uintptr_t addresses, std::vector<int32_t> gain, std::vector<int32_t> lift) {
            const RamSlots slots{experts, fitting, parts, offsets, blank_offset, first_address, (int64_t*)addresses};
            new (self) RamCache((Control*)control, reads, slots, gain, lift);
          },
          nb::keep_alive<1, 2>())
      .def(
          "serve", [](RamCache& self, Worker& worker) { worker.read_through(&self); }, nb::keep_alive<2, 1>())
      .def(
          "stage",
          [](RamCache& self, int layer, uintptr_t transfers, bool scored) {
            self.stage(layer, (Transfers*)transfers, scored);
          },
          Unlocked())
      .def("counts", [](RamCache& self) { return nb::make_tuple(self.active.load(), self.missing.load()); });
}
