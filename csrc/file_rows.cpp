#include "file_rows.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <vector>

namespace stoker {
namespace {

constexpr int64_t kLeastThreadRows = 2048, kMostThreads = 4;

bool read_in_turn(FileRows from, const int64_t* rows, int64_t count, uint8_t* out) {
  const auto [file, offset, size] = from;
  from.announce(rows, count);
  for (int64_t at = 0; at < count; ++at)
    if (pread(file, out + at * size, size, offset + rows[at] * size) != size) return false;
  return true;
}

}  // namespace

void FileRows::announce(const int64_t* rows, int64_t count) const {
  for (int64_t at = 0; at < count; ++at)
    posix_fadvise(file, offset + rows[at] * row_bytes, row_bytes, POSIX_FADV_WILLNEED);
}

bool FileRows::read(const int64_t* rows, int64_t count, uint8_t* out) const {
  const int64_t each = std::max(kLeastThreadRows, (count + kMostThreads - 1) / kMostThreads);
  std::vector<std::future<bool>> others;
  for (int64_t at = each; at < count; at += each)
    others.push_back(std::async(read_in_turn, *this, rows + at, std::min(each, count - at), out + at * row_bytes));
  bool is_whole = read_in_turn(*this, rows, std::min(each, count), out);
  for (auto& other : others) is_whole &= other.get();
  return is_whole;
}

}  // namespace stoker
