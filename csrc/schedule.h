// Threads, scratch memory and the division of rows into work. Compiled once, for the baseline.
#pragma once

#include <cstddef>

#include "kernels.h"

namespace nasc {

// A row with more entries than this is a hub, and is summed in pieces of this many.
constexpr Index kHubEntries = 512;

// Zeroed memory on a cache line's boundary. Throws std::bad_alloc.
class Memory {
 public:
  explicit Memory(std::size_t bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  void* data;
};

struct Piece {
  Index row, begin, end;
};

struct Task {
  Index begin, end, first_piece;
};

// Runs of rows of about equal cost, and the hubs' pieces. They depend on the pattern and the
// width alone, never on the threads, which is what makes sums repeatable. Without `rowptr` the
// rows are dense.
class Schedule {
 public:
  Schedule(const Index* rowptr, Index rows, Index width);
  ~Schedule();
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;

  const Task* tasks;
  const Piece* pieces;
  Index num_tasks, num_pieces;

 private:
  struct Storage;
  Storage* storage_;
};

// Hands out the numbers below `count`, each once. A thread starts on a stretch of its own, then
// helps with the others': two threads that meet on a new huge page would each clear one.
class Queue {
 public:
  Queue(Index count, int threads);

  // The next number for a thread that is on `stretch`, at first its own number; -1 at the end.
  Index take(int& stretch) const;

 private:
  struct Stretch;
  const int stretches_;
  const Memory memory_;
};

// Calls `body(context, thread)` on up to `threads` threads, and rethrows an exception from any.
void run_team(int threads, void (*body)(void*, int), void* context);

}  // namespace nasc
