#include "tests/kernels/generated_cases.h"

#include "tests/kernels/generated_harness.h"

namespace shardwright::internal::codegen {
namespace {

TensorType whole(Matrix m) { return {m.dtype, {m.rows, m.columns}}; }
TensorType per_row(Matrix m) { return {widen(m.dtype), {m.rows}}; }
TensorType per_column(Matrix m) { return {widen(m.dtype), {m.columns}}; }

// Writes a body over a row index and a column index.
Call over(Matrix m, const std::vector<TensorType>& inputs,
          const std::function<void(Body&, Expr, Expr)>& write) {
  return make_call(inputs, [&](Body& b) {
    const Exprs at = b.indices({m.rows, m.columns});
    write(b, at[0], at[1]);
  });
}

// Each of the first `count` outputs overwrites the input of the same number.
Call in_place(Call call, int count) {
  std::copy_n(call.inputs.begin(), count, call.outputs.begin());
  return call;
}

Expr sum(Expr x, const Exprs& indices) { return x.body->reduce(Combiner::kSum, x, indices); }

Expr mean(Expr x, Expr index) {
  const Compute& compute = x.body->compute();
  return sum(x, {index}) * (1.0 / compute.extents[compute.terms[index.id].integer]);
}

Expr inverse_deviation(Expr centred, Expr index) {
  return 1 / unary(Code::kSqrt, mean(centred * centred, index) + 1e-5);
}

Expr gelu_tanh(Expr x) { return unary(Code::kTanh, (x + x * x * x * 0.044715) * 0.7978845608); }

struct Softmax {
  Expr loss;
  Expr gradient;
};

Softmax softmax_loss(Body& b, Expr i, Expr j) {
  const Expr x = b.load(0, {i, j});
  const Expr is_label = binary(Code::kEqual, j + argument(b, 0), b.load(1, {i}));
  const Expr largest = b.reduce(Combiner::kMax, x, {j});
  const Expr power = unary(Code::kExp, x - largest);
  const Expr total = sum(power, {j});
  const Expr picked = sum(select(is_label, x, like(x, 0)), {j});
  return {unary(Code::kLog, total) + largest - picked, power / total - cast(is_label, x.type())};
}

}  // namespace

Call bias_gelu(Matrix m) {
  return over(m, {whole(m), per_column(m)}, [&](Body& b, Expr i, Expr j) {
    const Expr x = b.load(0, {i, j}) + b.load(1, {j});
    b.store({i, j}, x * 0.5 * (gelu_tanh(x) + 1), m.dtype);
  });
}

Call bias_gelu_gradient(Matrix m) {
  return over(m, {whole(m), whole(m), per_column(m)}, [&](Body& b, Expr i, Expr j) {
    const Expr x = b.load(1, {i, j}) + b.load(2, {j});
    const Expr t = gelu_tanh(x);
    const Expr slope = (t + 1 + x * (1 - t * t) * (x * x * 0.134145 + 1) * 0.7978845608) * 0.5;
    const Expr gradient = b.load(0, {i, j}) * slope;
    b.store({i, j}, gradient, m.dtype);
    b.store({j}, sum(gradient, {i}), widen(m.dtype));
  });
}

Call adamw(Matrix m) {
  const TensorType state{widen(m.dtype), {m.rows, m.columns}};
  const auto write = [&](Body& b, Expr i, Expr j) {
    const Expr g = b.load(3, {i, j}) * b.load(4, {});
    const Expr first = b.load(1, {i, j}) * 0.9 + g * 0.1;
    const Expr second = unary(Code::kAbs, b.load(2, {i, j})) * 0.95 + g * g * 0.05;
    const Expr step = cast(argument(b, 0), state.dtype);
    const Expr rate = 0.01 / (1 - binary(Code::kPow, like(g, 0.9), step));
    const Expr weight =
        b.load(0, {i, j}) * 0.99 - rate * first / (unary(Code::kSqrt, second) + 1e-8);
    for (const Expr value : {weight, first, second}) b.store({i, j}, value, state.dtype);
    b.store({i, j}, weight, m.dtype);
  };
  return in_place(over(m, {state, state, state, state, {state.dtype, {}}}, write), 3);
}

Call rotary(Matrix m) {
  const TensorType heads{m.dtype, {m.rows, 3, 2, m.columns}};
  return make_call({heads, whole(m), whole(m)}, [&](Body& b) {
    const Exprs at = b.indices(heads.shape);
    const Expr other = b.load(0, {at[0], at[1], 1 - at[2], at[3]});
    const Expr turned = select(at[2] < b.integer(1), -other, other);
    b.store(at, b.load(0, at) * b.load(1, {at[0], at[3]}) + turned * b.load(2, {at[0], at[3]}),
            m.dtype);
  });
}

Call concat(Matrix m) {
  const int64_t n = m.columns;
  return over({m.rows, 3 * n}, {whole(m), whole(m), whole(m)}, [&](Body& b, Expr i, Expr j) {
    const auto part = [&](int k) { return b.load(k, {i, clamp(j - b.integer(k * n), 0, n - 1)}); };
    const Expr rest = select(j < b.integer(2 * n), part(1), part(2));
    b.store({i, j}, select(j < b.integer(n), part(0), rest), m.dtype);
  });
}

Call embedding(Matrix m) {
  const TensorType table{m.dtype, {5, m.columns}};
  return over(m, {table, {DType::kInt32, {m.rows}}}, [&](Body& b, Expr i, Expr j) {
    const Expr id = b.load(1, {i}) - argument(b, 0);
    const Expr row = clamp(id, 0, 4);
    const Expr value = b.load(0, {row, j});
    b.store({i, j}, select(binary(Code::kEqual, id, row), value, like(value, 0)), m.dtype);
  });
}

Call residual_norm(Matrix m) {
  return over(m, {whole(m), whole(m), per_column(m), per_column(m)}, [&](Body& b, Expr i, Expr j) {
    const Expr x = b.load(0, {i, j}) + b.load(1, {i, j});
    const Expr centre = mean(x, j);
    const Expr scale = inverse_deviation(x - centre, j);
    b.store({i, j}, x, m.dtype);
    b.store({i, j}, (x - centre) * scale * b.load(2, {j}) + b.load(3, {j}), m.dtype);
    b.store({i}, centre, x.type());
    b.store({i}, scale, x.type());
  });
}

Call norm_gradient(Matrix m) {
  const auto write = [&](Body& b, Expr i, Expr j) {
    const Expr dy = b.load(0, {i, j});
    const Expr normal = (b.load(1, {i, j}) - b.load(2, {i})) * b.load(3, {i});
    const Expr g = dy * b.load(4, {j});
    b.store({i, j}, (g - mean(g, j) - normal * mean(g * normal, j)) * b.load(3, {i}), m.dtype);
    b.store({j}, sum(dy * normal, {i}), dy.type());
    b.store({j}, sum(dy, {i}), dy.type());
  };
  return in_place(over(m, {whole(m), whole(m), per_row(m), per_row(m), per_column(m)}, write), 1);
}

Call cross_entropy(Matrix m) {
  const auto write = [&](Body& b, Expr i, Expr j) {
    const Softmax softmax = softmax_loss(b, i, j);
    b.store({i, j}, softmax.gradient, m.dtype);
    b.store({i}, softmax.loss, widen(m.dtype));
  };
  return in_place(over(m, {whole(m), {DType::kInt64, {m.rows}}}, write), 1);
}

Call total_cross_entropy(Matrix m) {
  return over(m, {whole(m), {DType::kInt32, {m.rows}}}, [&](Body& b, Expr i, Expr j) {
    b.store({}, sum(softmax_loss(b, i, j).loss, {i}), widen(m.dtype));
  });
}

Call dropout_shard(Matrix m, int64_t whole_columns, bool counts) {
  return over(m, {whole(m)}, [&](Body& b, Expr i, Expr j) {
    const Expr place = (i + argument(b, 0)) * b.integer(whole_columns) + (j + argument(b, 1));
    const Expr word =
        b.add({Code::kRandomWord, DType::kUInt32, {b.integer(-77).id, b.integer(5).id, place.id}});
    const Expr drops = word < b.integer(int64_t{1} << 31, DType::kUInt32);
    const Expr x = b.load(0, {i, j});
    b.store({i, j}, select(drops, like(x, 0), x), m.dtype);
    if (counts) b.store({i}, sum(select(drops, like(x, 0), like(x, 1)), {j}), widen(m.dtype));
  });
}

Call with_padded_rows(Call call) {
  for (std::vector<View>* views : {&call.inputs, &call.outputs}) {
    for (View& view : *views) {
      if (view.shape.size() == 2) view.strides[0] = (view.strides[0] + 7) / 8 * 8;
    }
  }
  return call;
}

Call column_sum(Matrix m) {
  const auto write = [&](Body& b, Expr i, Expr j) {
    b.store({j}, b.load(0, {j}) + sum(b.load(1, {i, j}), {i}), widen(m.dtype));
  };
  return in_place(over(m, {per_column(m), whole(m)}, write), 1);
}

Call standardize_columns(Matrix m) {
  const auto write = [&](Body& b, Expr i, Expr j) {
    const Expr centred = b.load(0, {i, j}) - mean(b.load(0, {i, j}), i);
    b.store({i, j}, centred * inverse_deviation(centred, i), m.dtype);
  };
  return in_place(over(m, {whole(m)}, write), 1);
}

Call sum_of_squares(Matrix m) {
  return over(m, {whole(m)}, [&](Body& b, Expr i, Expr j) {
    b.store({}, sum(b.load(0, {i, j}) * b.load(0, {i, j}), {i, j}), widen(m.dtype));
  });
}

Call shifted_gram(Matrix m) {
  return over(m, {whole(m)}, [&](Body& b, Expr i, Expr j) {
    const Expr k = b.index(m.rows);
    const Expr product = sum(b.load(0, {i, j}) * b.load(0, {k, j}), {j});
    b.store({i, k}, product - b.reduce(Combiner::kMax, product, {k}), m.dtype);
  });
}

}  // namespace shardwright::internal::codegen
