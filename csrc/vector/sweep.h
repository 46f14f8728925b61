// Runs a kernel over rows on all threads. Each thread has its own Kernel, built from the
// arguments. Sums over nodes are kept a task and added in task order, and a hub's pieces are
// merged in order, so results do not depend on the threads.
#pragma once

#include "rows.h"

namespace nasc::NASC_ISA {

// Calls `work(kernel, i, scratch)` for each i below `count`. Whatever a thread updates often
// belongs in its scratch: near another thread's lines, the cores' prefetchers fight over them.
template <class T, class Kernel, class Args, class Work>
void share_out(const Args& args, Index count, Index scratch_size, int threads, Work work) {
  if (count == 0) return;
  threads = count > 1 ? threads : 1;
  const Queue queue(count, threads);
  auto body = [&](int stretch) {
    Kernel kernel(args);
    const Scratch<T> scratch(scratch_size);
    for (Index i; (i = queue.take(stretch)) >= 0;) work(kernel, i, scratch.get());
  };
  run_team(threads, [](void* f, int i) { (*static_cast<decltype(body)*>(f))(i); }, &body);
}

// One set of padded rows a task, whose total is added to `out`.
template <class T>
class TaskSums {
 public:
  TaskSums(Index tasks, const Array& out, Layout<T> layout)
      : tasks_(tasks),
        out_(out),
        layout_(layout),
        size_(out.size / (layout.heads * layout.channels) * layout.size),
        sums_(tasks * size_) {}

  Index size() const { return size_; }

  // Moves a finished task's sums here, and leaves zeros.
  void take(Index task, T* sums) const {
    add_to(sums_.get() + task * size_, sums, size_);
    clear(sums, size_);
  }

  void finish() const {
    if (size_ == 0) return;
    const Scratch<double> total(size_);
    for (Index task = 0; task < tasks_; ++task) {
      for (Index c = 0; c < size_; ++c) total.get()[c] += sums_.get()[task * size_ + c];
    }
    T* to = static_cast<T*>(out_.data);
    for (Index head = 0; head < size_; head += layout_.head) {
      for (Index c = 0; c < layout_.channels; ++c) *to++ += static_cast<T>(total.get()[head + c]);
    }
  }

 private:
  const Index tasks_;
  const Array out_;
  const Layout<T> layout_;
  const Index size_;
  const Scratch<T> sums_;
};

// For a Kernel with `row(index, sums)`.
template <class T, class Kernel, class Args>
void sweep_dense(const Args& args, Index rows, Layout<T> layout, int threads, Array total = {}) {
  const Schedule schedule(nullptr, rows, layout.size);
  const TaskSums<T> sums(schedule.num_tasks, total, layout);
  auto run_task = [&](Kernel& kernel, Index t, T* own_sums) {
    const Task task = schedule.tasks[t];
    for (Index row = task.begin; row < task.end; ++row) kernel.row(row, own_sums);
    sums.take(t, own_sums);
  };
  share_out<T, Kernel>(args, schedule.num_tasks, sums.size(), threads, run_task);
  sums.finish();
}

// For a Kernel that reduces a row's entries to `state_size(args)` numbers:
//   place(row, state)                where the row's state goes: that scratch, or its result
//   gather(row, begin, end, state)   sets the state from a run of entries, which may be empty
//   merge(state, other)              adds a later run's state
//   finish(row, state, sums)         writes the row's results
template <class T, class Kernel, class Args>
void sweep_sparse(const Args& args, const Csr& csr, Layout<T> layout, int threads,
                  Array total = {}) {
  const Schedule schedule(csr.rowptr, csr.rows, layout.size);
  const Index size = Kernel::state_size(args);
  const Scratch<T> partial(schedule.num_pieces * size);
  auto run_piece = [&](Kernel& kernel, Index p, T* state) {
    const Piece piece = schedule.pieces[p];
    kernel.gather(piece.row, piece.begin, piece.end, state);
    __builtin_memcpy(partial.get() + p * size, state, size * sizeof(T));
  };
  share_out<T, Kernel>(args, schedule.num_pieces, size, threads, run_piece);

  const TaskSums<T> sums(schedule.num_tasks, total, layout);
  auto run_task = [&](Kernel& kernel, Index t, T* scratch) {
    const Task task = schedule.tasks[t];
    T *piece = partial.get() + task.first_piece * size, *own_sums = scratch + size;
    for (Index row = task.begin; row < task.end; ++row) {
      T* const state = kernel.place(row, scratch);
      const Index begin = csr.rowptr[row], end = csr.rowptr[row + 1];
      if (end - begin <= kHubEntries) {
        kernel.gather(row, begin, end, state);
      } else {
        __builtin_memcpy(state, piece, size * sizeof(T));
        piece += size;
        for (Index at = begin + kHubEntries; at < end; at += kHubEntries, piece += size) {
          kernel.merge(state, piece);
        }
      }
      kernel.finish(row, state, own_sums);
    }
    sums.take(t, own_sums);
  };
  share_out<T, Kernel>(args, schedule.num_tasks, size + sums.size(), threads, run_task);
  sums.finish();
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `use` with a zero of the accumulation type that goes with these features.
template <class Use>
void with_wide(const Array& features, Use use) {
  features.dtype == Dtype::f64 ? use(0.0) : use(0.0f);
}

}  // namespace nasc::NASC_ISA
