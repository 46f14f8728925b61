#include "schedule.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace nasc {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr Index kMaxTasks = 1024;
constexpr Index kMinTaskElements = 1 << 17;
constexpr Index kRowCost = 2;  // In entries.

int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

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

struct alignas(64) Queue::Stretch {
  Index next, end;
  char apart[64];  // Cores fetch cache lines in pairs.
};

Queue::Queue(Index count, int threads) : stretches_(threads), memory_(threads * sizeof(Stretch)) {
  Stretch* all = static_cast<Stretch*>(memory_.data);
  for (int i = 0; i < threads; ++i) all[i] = {count * i / threads, count * (i + 1) / threads, {}};
}

Index Queue::take(int& stretch) const {
  for (int tried = 0; tried < stretches_; ++tried, stretch = (stretch + 1) % stretches_) {
    Stretch& own = static_cast<Stretch*>(memory_.data)[stretch];
    const Index number = __atomic_fetch_add(&own.next, 1, __ATOMIC_RELAXED);
    if (number < own.end) return number;
  }
  return -1;
}

void run_team(int threads, void (*body)(void*, int), void* context) {
  if (threads <= 1) return body(context, 0);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    body(context, thread_number());
  } catch (...) {
#pragma omp critical(nasc_failure)
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace nasc
