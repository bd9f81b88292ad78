// Reads scattered rows of a matrix in a file. A prompt's chunk needs tens of thousands of an n-gram table's rows.
#pragma once

#include <cstdint>

namespace stoker {

struct FileRows {
  // Has the system start to read these rows, so that the disk works on all of them at once.
  void announce(const int64_t* rows, int64_t count) const;

  // Returns false if any row could not be read whole.
  bool read(const int64_t* rows, int64_t count, uint8_t* out) const;

  int file;
  int64_t offset, row_bytes;
};

}  // namespace stoker
