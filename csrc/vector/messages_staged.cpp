// Every form of message that messages.cpp has no loop for, and its backward. A thread owns whole
// rows, or pieces of a hub, and takes their entries in batches.
//
// Under a softmax, p = exp(t (m - lead)) / sum, where `lead` is the message with the highest score.
// Backward needs m - out. It gets that as (m - lead) - drift, where drift is the mean of m - lead
// under p, so that it has the error of the messages' spread and not that of their size.
#include "extremes.h"
#include "message_batch.h"

namespace nasc::NASC_ISA {
namespace {

// The state is the sum, or an extreme's. For a softmax it is a row each for `lead` and for the sums
// of the exponentials, of those times m, and of those times m - lead.
template <class T>
class Forward : MessageBatch<T> {
  using Base = MessageBatch<T>;
  using Base::in_, Base::layout_, Base::width_, Base::temperature_, Base::W;
  using V = Vec<T>;

 public:
  explicit Forward(const MessagesArgs& a)
      : Base(a.in, a.csr, Messages::kTarget, {}, {}),
        out_(a.out, layout_),
        kept_(a.best, {layout_.heads * (temperature_.data ? 2 : 1), layout_.channels}),
        counts_(a.ties, layout_),
        later_(state_size(a)) {}

  static Index state_size(const MessagesArgs& a) {
    return (a.in.temperature.data ? 4 : a.in.extreme ? 2 : 1) * Base::of_messages(a.in).size;
  }

  T* place(Index row, T* state) const { return counts_ ? state : out_.draft(row); }

  NASC_RARE void gather(Index row, Index begin, Index end, T* state) {
    const V start = splat<T>(in_.extreme ? -__builtin_inf() : 0);
    for (Index c = 0; c < width_; c += W) store(state + c, start);
    if (counts_) clear(state + width_, width_);
    T* softmax = state;
    this->in_batches(row, begin, end, [&](int count) NASC_LAMBDA {
      this->activate_sums(count);
      const T* messages = this->messages_in(this->values(), count);
      if (in_.extreme) return contend_all(messages, count, state);
      if (!temperature_.data) return this->add_rows(state, messages, count);
      weigh(messages, count, softmax);
      if (softmax != state) merge(state, softmax);
      softmax = later_.get();
    });
  }

  NASC_RARE void merge(T* state, const T* other) const {
    const Index size = width_;
    if (in_.extreme) return merge_extremes(state, other, size);
    if (!temperature_.data) return add_to(state, other, size);
    for (Index c = 0; c < size; c += W) {
      const V gap = load(other + c) - load(state + c), score = gap * load(temperature_.data + c);
      const V small = exp_of_negative(minus_abs(score)), one = splat<T>(1);
      const Mask<T> wins = score > 0;
      const V own = wins ? small : one, others = wins ? one : small;
      const auto of = [=](const T* from, int row)
                          NASC_LAMBDA { return load(from + row * size + c); };
      const V moved = (wins ? -of(state, 1) : of(other, 1)) * small * gap;
      store(state + c, wins ? of(other, 0) : of(state, 0));
      for (int row = 1; row < 4; ++row) {
        const V sum = fma(of(state, row), own, of(other, row) * others);
        store(state + row * size + c, row == 3 ? sum + moved : sum);
      }
    }
  }

  void finish(Index row, const T* state, T*) const {
    const Index size = width_;
    if (!counts_) return out_.commit(row);
    T *out = out_.draft(row), *kept = kept_.draft(row), *counts = counts_.draft(row);
    if (in_.extreme) finish_extremes<T>(state, size, in_.extreme, out, kept, counts);
    for (Index c = 0; temperature_.data && c < size; c += W) {
      const V sum = load(state + size + c);
      store(out + c, where(sum != 0, load(state + 2 * size + c) / sum));
      store(kept + c, load(state + c)), store(counts + c, sum);
      store(kept + size + c, where(sum != 0, load(state + 3 * size + c) / sum));
    }
    out_.commit(row), kept_.commit(row), counts_.commit(row);
  }

 private:
  NASC_INLINE void contend_all(const T* messages, int count, T* state) const {
    const Index size = width_;
    const V sign = splat<T>(in_.extreme);
    for (Index c = 0; c < size; c += W) {
      V best = load(state + c), ties = load(state + size + c);
      for (int k = 0; k < count; ++k) {
        contend(best, ties, load(messages + k * size + c) * sign, splat<T>(1));
      }
      store(state + c, best), store(state + size + c, ties);
    }
  }

  // The softmax's state for one batch.
  NASC_INLINE void weigh(const T* messages, int count, T* state) {
    const Index size = width_, all = count * size;
    T* const powers = this->spare(0);
    for (Index c = 0; c < size; c += W) {
      const V t = load(temperature_.data + c), sign = by_sign(t, splat<T>(-1), splat<T>(1));
      V lead = load(messages + c) * sign;
      for (Index at = c + size; at < all; at += size) {
        const V signed_message = load(messages + at) * sign;
        lead = signed_message > lead ? signed_message : lead;
      }
      store(state + c, lead *= sign);
      for (Index at = c; at < all; at += size) store(powers + at, (load(messages + at) - lead) * t);
    }
    this->wanted_ = exponentiate(powers, all, this->wanted_);
    for (Index c = 0; c < size; c += W) {
      const V lead = load(state + c);
      V sum{}, total{}, drift{};
      for (Index at = c; at < all; at += size) {
        const V power = load(powers + at), message = load(messages + at);
        sum += power, total = fma(power, message, total), drift = fma(power, message - lead, drift);
      }
      store(state + size + c, sum), store(state + 2 * size + c, total);
      store(state + 3 * size + c, drift);
    }
  }

  const Rows<T> out_, kept_, counts_;
  const Scratch<T> later_;
};

// The state is a row each for the gradients of the row's own term, its gate and its temperature,
// and then the rows of the projection's.
template <class T>
class Backward : MessageBatch<T> {
  using Base = MessageBatch<T>;
  using Base::in_, Base::terms_, Base::layout_, Base::width_, Base::parts_, Base::rank_, Base::W;
  using Base::proj_, Base::temperature_, Base::ids_, Base::values, Base::slopes, Base::spare;
  using V = Vec<T>;

 public:
  explicit Backward(const MessagesBackwardArgs& a)
      : Base(a.in, a.csr, a.side, a.grad, a.best),
        to_own_(a.grad_own, terms_),
        to_gate_(a.grad_gate, terms_),
        to_temperature_(a.grad_temperature, layout_),
        to_edge_(rank_ ? Array{} : a.grad_edge, terms_),
        to_features_(static_cast<T*>(rank_ ? a.grad_edge.data : nullptr)),
        to_weight_(static_cast<T*>(a.grad_weight.data)),
        proj_rows_(rows_to_sum(a)),
        size_(state_size(a)),
        lanes_(to_features_ ? padded<T>(rank_) : 0),
        transposed_(terms_.size * lanes_),
        by_feature_(this->capacity_ * lanes_),
        last_lanes_(first_lanes<T>(W - (layout_.head - layout_.channels))) {
    for (Index k = 0; to_features_ && k < proj_.count; ++k) {
      for (Index c = 0; c < terms_.size; ++c) {
        transposed_.get()[c * lanes_ + k] = proj_.data[k * terms_.size + c];
      }
    }
  }

  static Index state_size(const MessagesBackwardArgs& a) {
    return (3 + whole_blocks(rows_to_sum(a))) * Base::of_terms(a.in).size;
  }

  static T* place(Index, T* state) { return state; }

  NASC_RARE void gather(Index row, Index begin, Index end, T* state) {
    clear(state, terms_.size);
    if (to_gate_ || to_temperature_ || proj_rows_) clear(state + terms_.size, size_ - terms_.size);
    this->in_batches(row, begin, end, [&](int count) NASC_LAMBDA {
      if (in_.src.data) this->activate_sums(count);
      to_messages(count, state + 2 * terms_.size);
      if (to_weight_) to_weights(count);
      to_sums(count, state + terms_.size);
      to_terms(count, state);
    });
  }

  void merge(T* state, const T* other) const { add_to(state, other, size_); }

  void finish(Index row, const T* state, T* sums) const {
    const auto write = [&](const Rows<T>& to, int number, Index size) {
      if (!to) return;
      __builtin_memcpy(to.draft(row), state + number * terms_.size, size * sizeof(T));
      to.commit(row);
    };
    write(to_own_, 0, terms_.size), write(to_gate_, 1, terms_.size);
    write(to_temperature_, 2, width_);
    add_to(sums, state + 3 * terms_.size, proj_rows_ * terms_.size);
  }

 private:
  static Index rows_to_sum(const MessagesBackwardArgs& a) {
    return a.grad_proj.size / (a.in.heads * a.in.channels);
  }

  // Points `grads_` to the gradient of each message.
  NASC_RARE void to_messages(int count, T* to_temperature) {
    const Index size = width_;
    for (int k = 0; k < count; ++k) grads_[k] = this->grad_.at[k];
    if (!this->kept_.rows) return;
    const T *messages = this->messages_in(spare(0), count), *const temperature = temperature_.data;
    T* grad = spare(1);
    if (temperature) {
      for (int k = 0; k < count; ++k) {
        const T* lead = this->kept_.at[k];
        for (Index c = 0, at = k * size; c < size; c += W, at += W) {
          store(grad + at, (load(messages + at) - load(lead + c)) * load(temperature + c));
        }
      }
      this->wanted_ = exponentiate(grad, count * size, this->wanted_);
    }
    const bool is_semi_grad = in_.is_semi_grad, sums_temperature = bool(to_temperature_);
    for (int k = 0; k < count; ++k, messages += size, grad += size) {
      const T *given = grads_[k], *kept = this->kept_.at[k];
      for (Index c = 0; !temperature && c < size; c += W) {
        store(grad + c, load(given + c) * where(load(messages + c) == load(kept + c), splat<T>(1)));
      }
      for (Index c = 0; temperature && c < size; c += W) {
        const V share = load(given + c) * load(grad + c);
        const V apart = load(messages + c) - load(kept + c) - load(kept + size + c);
        const V to_score = share * apart;
        if (sums_temperature) {
          store(to_temperature + c, fma(to_score, apart, load(to_temperature + c)));
        }
        store(grad + c, is_semi_grad ? share : fma(to_score, load(temperature + c), share));
      }
      grads_[k] = grad;
    }
  }

  // An infinite operand leaves NaN in the padding, which no sum over lanes may take.
  NASC_RARE void to_weights(int count) const {
    const Layout<T> l = layout_;
    for (int k = 0; k < count; ++k) {
      const T *act = values() + k * l.size, *factor = this->factor_of(k), *grad = grads_[k];
      for (Index h = 0; h < l.heads; ++h) {
        V dot{};
        for (Index c = h * l.head, end = c + l.head; c < end; c += W) {
          const V term =
              load(grad + c) * (factor ? load(act + c) * load(factor + c) : load(act + c));
          dot += c + W == end ? where(last_lanes_, term) : term;
        }
        to_weight_[ids_[k] * l.heads + h] = lane_sum(dot)[0];
      }
    }
  }

  // Replaces `slopes` with the gradients of the sums. ReLU stops even an infinite gradient.
  NASC_RARE void to_sums(int count, T* to_gate) const {
    const Layout<T> l = layout_;
    const bool sums_gate = to_gate_ && !in_.is_gate_inside;
    for (int part = 0; part < parts_; ++part) {
      const int kind = this->act(part).kind;
      for (int k = 0; k < count; ++k) {
        const T *act = values() + k * l.size, *factor = part ? act : this->factor_of(k);
        const T *grad = grads_[k], *own = values(part) + k * l.size;
        T* dz = slopes(part) + k * l.size;
        for (Index h = 0; h < l.heads; ++h) {
          const V weight = this->weight_of(k, h);
          for (Index c = h * l.head; c < (h + 1) * l.head; c += W) {
            V g = load(grad + c) * weight;
            if (sums_gate) store(to_gate + c, fma(g, load(act + c), load(to_gate + c)));
            if (factor) g *= load(factor + c);
            if (kind == Activation::kRelu) {
              g = where(load(own + c) != 0, g);
            } else if (kind != Activation::kIdentity) {
              g *= load(dz + c);
            }
            store(dz + c, g);
          }
        }
      }
    }
  }

  NASC_RARE void to_terms(int count, T* state) const {
    const Index width = width_, size = terms_.size;
    const bool is_scaled = in_.is_gate_inside && this->side_ == Messages::kSource;
    if (in_.is_gate_inside && to_gate_) add_products(state + size, this->src_.at, count);
    if (is_scaled && to_own_) add_products(state, this->gate_.at, count);
    for (int part = 0; part < parts_; ++part) {
      const T* dz = slopes(part);
      if (!is_scaled && to_own_) this->add_rows(state + part * width, dz, count);
      if (proj_rows_) {
        small_product<T>({this->features_.get(), 1, rank_}, {dz, width}, rank_, count, width,
                         {state + 3 * size + part * width, size}, true);
      }
      // In short runs of channels, since one long sum would gather rounding errors.
      const Index channels = layout_.channels, run = 8 + channels / 32;
      for (Index c = 0; to_features_ && c < channels; c += run) {
        small_product<T>({dz + c, width}, {transposed_.get() + (part * width + c) * lanes_, lanes_},
                         count, smaller(run, channels - c), lanes_, {by_feature_.get(), lanes_},
                         part || c);
      }
    }
    for (int k = 0; to_features_ && k < count; ++k) {
      __builtin_memcpy(to_features_ + ids_[k] * proj_.count, by_feature_.get() + k * lanes_,
                       proj_.count * sizeof(T));
    }
    for (int k = 0; to_edge_ && k < count; ++k) {
      for (int part = 0; part < parts_; ++part) {
        __builtin_memcpy(to_edge_.draft(ids_[k]) + part * width, slopes(part) + k * width,
                         width * sizeof(T));
      }
      to_edge_.commit(ids_[k]), to_edge_.prefetch(this->next_ids_[k]);
    }
  }

  // Adds each entry's gradient of the sum, times its row of `factors`.
  NASC_RARE void add_products(T* sum, const T* const* factors, int count) const {
    const Index width = width_;
    const T* const dz = slopes();
    for (Index c = 0; c < width; c += W) {
      V total = load(sum + c);
      for (int k = 0; k < count; ++k) {
        total = fma(load(dz + k * width + c), load(factors[k] + c), total);
      }
      store(sum + c, total);
    }
  }

  const Rows<T> to_own_, to_gate_, to_temperature_, to_edge_;
  T *const to_features_, *const to_weight_;
  const Index proj_rows_, size_, lanes_;
  const Scratch<T> transposed_, by_feature_;
  const Mask<T> last_lanes_;
  const T* grads_[kMostEntries];
};

}  // namespace

void staged_messages(const MessagesArgs& a, int threads) {
  with_wide(a.in.src, [&](auto zero) {
    using T = decltype(zero);
    sweep_sparse<T, Forward<T>>(a, a.csr, MessageBatch<T>::of_terms(a.in), threads);
  });
}

void staged_messages_backward(const MessagesBackwardArgs& a, int threads) {
  with_wide(a.grad, [&](auto zero) {
    using T = decltype(zero);
    sweep_sparse<T, Backward<T>>(a, a.csr, MessageBatch<T>::of_terms(a.in), threads, a.grad_proj);
  });
}

}  // namespace nasc::NASC_ISA
