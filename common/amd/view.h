// A strided tensor that knows its shape.
#pragma once

#include "core/problem.h"
#include "core/validate.h"

namespace te_rocm::amd {

// The order of the axes in memory, outermost first.
enum class Order { kBhsd, kBshd, kHbsd };

struct Shape {
  int64_t batch, heads, rows, channels, element_bytes;

  int64_t elements() const { return batch * heads * rows * channels; }

  Rows strides(Order order) const {
    const int64_t entry = heads * rows * channels;
    if (order == Order::kBhsd) return {nullptr, entry, rows * channels, channels};
    if (order == Order::kBshd) return {nullptr, entry, channels, heads * channels};
    return {nullptr, rows * channels, batch * rows * channels, channels};
  }
};

struct View : Rows, Shape {
  const char* name;

  // An axis of one entry has no say in these questions.
  bool is_laid_out(Order order) const {
    const Rows dense = strides(order);
    return (batch == 1 || batch_stride == dense.batch_stride) &&
           (heads == 1 || head_stride == dense.head_stride) &&
           (rows == 1 || row_stride == dense.row_stride);
  }

  // Whether each batch entry's rows follow those of the one before.
  bool is_packable() const { return batch == 1 || batch_stride == rows * row_stride; }

  // The same memory, for a view that is_laid_out that way, with no stride left arbitrary.
  View in_order(Order order) const {
    View view{strides(order), *this, name};
    view.data = data;
    return view;
  }
};

// For a kernel that steps through the batch by sequence, of which a packed side's one entry has
// many.
inline Rows by_sequence(const View& view) {
  return {view.data, view.batch == 1 ? 0 : view.batch_stride, view.head_stride, view.row_stride};
}

// A view's strides in bytes.
struct Bytes {
  explicit Bytes(const View& view)
      : batch(view.batch_stride * view.element_bytes),
        head(view.head_stride * view.element_bytes),
        row(view.row_stride * view.element_bytes) {}

  int64_t batch, head, row;
};

inline View view_of(const char* name, const Pairs& pairs) {
  const auto& [batch, heads, queries, keys] = pairs.shape;
  return {{pairs.data, pairs.stride[0], pairs.stride[1], pairs.stride[2]},
          {batch, heads, queries, keys, 2},
          name};
}

// An absent tensor, of which only questions are asked, counts as contiguous.
inline View view_of(const char* name, const Rows& rows, const Shape& shape) {
  View view{rows, shape, name};
  const bool is_absent = rows.data == nullptr || rows.data == placeholder();
  if (is_absent && rows.row_stride == 0) return view.in_order(Order::kBshd);
  if (shape.batch == 1) view.batch_stride = 0;
  if (shape.heads == 1) view.head_stride = 0;
  if (shape.rows == 1) view.row_stride = shape.channels;
  return view;
}

inline View residual_of(const Problem& problem, Shape out) {
  out.element_bytes = 1;
  return view_of("out_residual", problem.out_residual, out);
}

struct Operands {
  explicit Operands(const Problem& p) {
    const auto shape = [&](const Sequences& side, int64_t heads, int64_t channels) {
      return Shape{side.packed ? 1 : p.batch, heads, side.rows, channels, element_bytes(p.dtype)};
    };
    q = view_of("q", p.q, shape(p.queries, p.heads, p.head_dim_qk));
    k = view_of("k", p.k, shape(p.keys, p.kv_heads, p.head_dim_qk));
    v = view_of("v", p.v, shape(p.keys, p.kv_heads, p.head_dim_v));
    out = view_of("out", p.out, shape(p.queries, p.heads, p.head_dim_v));
    d_out = view_of("d_out", p.d_out, out);
    d_q = view_of("d_q", p.d_q, q);
    d_k = view_of("d_k", p.d_k, k);
    d_v = view_of("d_v", p.d_v, v);
  }

  View q, k, v, out, d_out, d_q, d_k, d_v;
};

}  // namespace te_rocm::amd
