#include "schedule.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <vector>

namespace nasc {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr Index kMaxTasks = 1024;
constexpr Index kMinTaskElements = 1 << 17;
constexpr Index kRowCost = 2;  // In entries.

}  // namespace

Memory::Memory(std::size_t bytes) : data(::operator new(bytes, kCacheLine)) {
  std::memset(data, 0, bytes);
}

Memory::~Memory() { ::operator delete(data, kCacheLine); }

struct Schedule::Storage {
  std::vector<Task> tasks;
  std::vector<Piece> pieces;
};

Schedule::Schedule(const Index* rowptr, Index rows, Index width) {
  auto storage = std::make_unique<Storage>();
  const Index total = (rowptr ? rowptr[rows] : 0) + kRowCost * rows;
  const Index share = std::max(kMinTaskElements / std::max<Index>(width, 32), total / kMaxTasks);
  for (Index row = 0; row < rows;) {
    Task task{row, row, static_cast<Index>(storage->pieces.size())};
    if (!rowptr) row = std::min(rows, row + share / kRowCost + 1);
    for (Index cost = 0; rowptr && row < rows && cost <= share; ++row) {
      const Index begin = rowptr[row], end = rowptr[row + 1];
      if (end - begin <= kHubEntries) {
        cost += kRowCost + end - begin;
        continue;
      }
      for (Index at = begin; at < end; at += kHubEntries, cost += kRowCost) {
        storage->pieces.push_back({row, at, std::min(end, at + kHubEntries)});
      }
    }
    task.end = row;
    storage->tasks.push_back(task);
  }
  tasks = storage->tasks.data();
  pieces = storage->pieces.data();
  num_tasks = static_cast<Index>(storage->tasks.size());
  num_pieces = static_cast<Index>(storage->pieces.size());
  storage_ = storage.release();
}

Schedule::~Schedule() { delete storage_; }

void run_team(int threads, void (*body)(void*), void* context) {
  if (threads <= 1) return body(context);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    body(context);
  } catch (...) {
#pragma omp critical(nasc_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace nasc
