// The CPU's attention against the textbook's formulas in float64, with each instruction set that
// this processor has.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "core/base/random.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/attention_span.h"
#include "kernels/library/attention.h"

namespace shardwright::internal {
namespace {

using enum AttentionInput;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// An operand's values, with `gap` unused elements after each row. A size of 1 is broadcast.
struct TestOperand {
  TestOperand() = default;
  explicit TestOperand(const Shape& shape, int64_t gap = 0, DType dtype = DType::kFloat64) {
    Shape whole = shape;
    whole.back() += gap;
    view = {0, dtype, 0, shape, dense_strides(whole)};
    values.resize(element_count(whole));
  }

  double& at(std::initializer_list<int64_t> index) {
    int64_t place = 0;
    size_t dimension = 0;
    for (const int64_t i : index) {
      place += view.shape[dimension] == 1 ? 0 : i * view.strides[dimension];
      ++dimension;
    }
    return values[place];
  }

  View view;
  std::vector<double> values;
};

struct AttentionResults {
  TestOperand y, lse, dq, dk, dv, dbias;
};

struct AttentionSizes {
  int64_t batch = 1, queries = 1, keys = 1, heads = 1, key_heads = 1, width = 4, value_width = 4;
};

class AttentionCase {
 public:
  AttentionCase(AttentionSizes sizes, uint64_t seed) : n(sizes), random(seed) {
    q = numbers({n.batch, n.queries, n.heads, n.width}, 3);
    k = numbers({n.batch, n.keys, n.key_heads, n.width}, 1);
    v = numbers({n.batch, n.keys, n.key_heads, n.value_width}, 0);
    dy = numbers({n.batch, n.queries, n.heads, n.value_width}, 2);
    spec.scale = 0.75;
  }

  int64_t between(int64_t low, int64_t high) { return low + random() % (high - low + 1); }
  bool one_in(int64_t count) { return between(1, count) == 1; }

  // They lie in [-1, 1], and float32 holds them exactly.
  TestOperand numbers(const Shape& shape, int64_t gap = 0) {
    TestOperand operand(shape, gap);
    for (double& value : operand.values) value = between(-4096, 4096) / 4096.0;
    return operand;
  }

  // Runs of about `length` equal integers.
  TestOperand runs(const Shape& shape, DType dtype, int64_t low, int64_t high, int64_t length) {
    TestOperand operand(shape, 0, dtype);
    double value = between(low, high);
    for (double& each : operand.values) each = value = one_in(length) ? between(low, high) : value;
    return operand;
  }

  void add(AttentionInput input, TestOperand operand) {
    spec.set(input);
    optional[input] = std::move(operand);
  }

  AttentionResults by_formulas() {
    AttentionResults results = zero_results();
    for (int64_t b = 0; b < n.batch; ++b) {
      for (int64_t h = 0; h < n.heads; ++h) {
        for (int64_t i = 0; i < n.queries; ++i) add_query(b, h, i, results);
      }
    }
    return results;
  }

  AttentionResults by_kernel(DType dtype, const simd::InstructionSet& instructions, int threads) {
    AttentionResults r = zero_results();
    std::vector<TestOperand*> gradients = {&r.dq, &r.dk, &r.dv};
    if (spec.bias_gradient) gradients.push_back(&r.dbias);
    CpuContext context(threads);
    run(kAttentionCall, dtype, instructions, context, {&q, &k, &v}, {&r.y, &r.lse});
    run(kAttentionGradCall, dtype, instructions, context, {&q, &k, &v, &r.y, &r.lse, &dy},
        gradients);
    return r;
  }

  AttentionSizes n;
  std::mt19937_64 random;
  AttentionSpec spec;
  TestOperand q, k, v, dy;
  std::map<AttentionInput, TestOperand> optional;

 private:
  AttentionResults zero_results() {
    return {TestOperand(dy.view.shape, 1),
            TestOperand({n.batch, n.heads, n.queries}),
            TestOperand(q.view.shape, 2),
            TestOperand(k.view.shape, 0),
            TestOperand(v.view.shape, 3),
            spec.bias_gradient ? TestOperand(optional[kBias].view.shape) : TestOperand()};
  }

  bool sees(int64_t b, int64_t h, int64_t i, int64_t j) {
    const int64_t ahead = (j + spec.key_offset) - (i + spec.query_offset);
    return !(spec.causal && ahead > 0) && (spec.window_left < 0 || -ahead <= spec.window_left) &&
           (spec.window_right < 0 || ahead <= spec.window_right) &&
           (!spec.has(kStarts) || j >= optional[kStarts].at({b, i})) &&
           (!spec.has(kKeyDocuments) ||
            optional[kQueryDocuments].at({b, i}) == optional[kKeyDocuments].at({b, j})) &&
           (!spec.has(kKeyMask) || optional[kKeyMask].at({b, j}) != 0) &&
           (!spec.has(kMask) || optional[kMask].at({b, h, i, j}) != 0);
  }

  double dropout_factor(int64_t b, int64_t h, int64_t i, int64_t j) {
    if (spec.dropout_p == 0) return 1;
    const std::vector<double>& seed = optional[kDropoutSeed].values;
    const int64_t row = optional[kDropoutRows].at({b, h, i});
    const uint32_t word = random_word(static_cast<int64_t>(seed[0]), seed[1], row * n.keys + j);
    return spec.dropout_p == 1 || word < dropout_threshold(spec.dropout_p)
               ? 0
               : 1 / (1 - spec.dropout_p);
  }

  static double dot(const double* a, const double* b, int64_t size) {
    double sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += a[i] * b[i];
    return sum;
  }
  static void add_multiple(double* to, double times, const double* from, int64_t size) {
    for (int64_t i = 0; i < size; ++i) to[i] += times * from[i];
  }

  void add_query(int64_t b, int64_t h, int64_t i, AttentionResults& r) {
    struct Key {
      int64_t j;
      double score, cap_slope, weight, weight_gradient;
    };
    const int64_t kv = h / (n.heads / n.key_heads);
    const double* query = &q.at({b, i, h});
    const double* incoming = &dy.at({b, i, h});
    const double sink = spec.has(kSinks) ? optional[kSinks].at({h}) : kMinusInfinity;
    double largest = sink;
    std::vector<Key> seen;
    for (int64_t j = 0; j < n.keys; ++j) {
      if (!sees(b, h, i, j)) continue;
      Key key{j, spec.scale * dot(query, &k.at({b, j, kv}), n.width), 1};
      if (spec.softcap != 0) {
        key.cap_slope = 1 / std::pow(std::cosh(key.score / spec.softcap), 2);
        key.score = spec.softcap * std::tanh(key.score / spec.softcap);
      }
      if (spec.has(kBias)) key.score += optional[kBias].at({b, h, i, j});
      largest = std::max(largest, key.score);
      seen.push_back(key);
    }
    r.lse.at({b, h, i}) = kMinusInfinity;
    if (largest == kMinusInfinity) return;
    double total = std::exp(sink - largest);
    for (const Key& key : seen) total += std::exp(key.score - largest);
    r.lse.at({b, h, i}) = largest + std::log(total);
    double mean = 0;
    for (Key& key : seen) {
      const double* value = &v.at({b, key.j, kv});
      const double factor = dropout_factor(b, h, i, key.j);
      key.weight = std::exp(key.score - largest) / total;
      key.weight_gradient = factor * dot(incoming, value, n.value_width);
      mean += key.weight * key.weight_gradient;
      add_multiple(&r.y.at({b, i, h}), key.weight * factor, value, n.value_width);
      add_multiple(&r.dv.at({b, key.j, kv}), key.weight * factor, incoming, n.value_width);
    }
    for (const Key& key : seen) {
      const double of_score = key.weight * (key.weight_gradient - mean);
      const double of_product = of_score * key.cap_slope * spec.scale;
      if (spec.bias_gradient) r.dbias.at({b, h, i, key.j}) += of_score;
      add_multiple(&r.dq.at({b, i, h}), of_product, &k.at({b, key.j, kv}), n.width);
      add_multiple(&r.dk.at({b, key.j, kv}), of_product, query, n.width);
    }
  }

  // Calls `visit` with a pointer of the type that `dtype` names.
  template <typename Visit>
  static void with_type(DType dtype, std::byte* data, const Visit& visit) {
    if (dtype == DType::kFloat32) visit(reinterpret_cast<float*>(data));
    if (dtype == DType::kFloat64) visit(reinterpret_cast<double*>(data));
    if (dtype == DType::kInt64) visit(reinterpret_cast<int64_t*>(data));
    if (dtype == DType::kBool) visit(reinterpret_cast<bool*>(data));
  }

  // Outputs and scratch memory start as NaN, and the gaps as zeros, so a missing or stray write
  // shows.
  void run(CallKind kind, DType floats, const simd::InstructionSet& instructions,
           CpuContext& context, std::vector<TestOperand*> inputs,
           const std::vector<TestOperand*>& outputs) {
    for (auto& [input, operand] : optional) inputs.push_back(&operand);
    Call call{.kind = kind, .attrs = spec.attrs()};
    Operands operands;
    std::vector<std::vector<std::byte>> memory;
    const auto place = [&](TestOperand& operand, std::vector<View>& views) {
      View& view = views.emplace_back(operand.view);
      if (view.dtype == DType::kFloat64) view.dtype = floats;
      std::byte* data = memory.emplace_back(operand.values.size() * size_of(view.dtype)).data();
      with_type(view.dtype, data, [&](auto* to) { std::ranges::copy(operand.values, to); });
      return data;
    };
    for (TestOperand* input : inputs) operands.inputs.push_back(place(*input, call.inputs));
    for (TestOperand* output : outputs) {
      const View& view = output->view;
      for (size_t at = 0; at < output->values.size(); at += view.strides[view.shape.size() - 2])
        std::fill_n(&output->values[at], view.shape.back(), std::nan(""));
      operands.outputs.push_back(place(*output, call.outputs));
    }
    const std::shared_ptr<Kernel> kernel = make_cpu_attention(call, context, instructions);
    for (std::vector<std::byte>& own : context.scratch) std::memset(own.data(), 0xff, own.size());
    kernel->launch(operands);
    for (size_t i = 0; i < outputs.size(); ++i) {
      std::vector<double>& values = outputs[i]->values;
      with_type(floats, operands.outputs[i],
                [&](auto* from) { std::copy_n(from, values.size(), values.begin()); });
    }
  }
};

template <typename Check>
void for_each_result(AttentionResults& a, AttentionResults& b, const Check& check) {
  check("y", a.y, b.y);
  check("lse", a.lse, b.lse);
  check("dq", a.dq, b.dq);
  check("dk", a.dk, b.dk);
  check("dv", a.dv, b.dv);
  check("dbias", a.dbias, b.dbias);
}

// Each difference is within a tolerance times the larger of 1 and the result's largest magnitude.
void check_against_formulas(AttentionCase& test) {
  AttentionResults expected = test.by_formulas();
  for (const simd::InstructionSet* instructions : simd::instruction_sets()) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
      const double tolerance =
          (dtype == DType::kFloat64 ? 1e-13 : 1e-5) * std::max(test.spec.scale, 1.0);
      AttentionResults actual = test.by_kernel(dtype, *instructions, 1);
      for_each_result(actual, expected, [&](const char* name, TestOperand& a, TestOperand& e) {
        double largest = 1;
        for (const double x : e.values)
          largest = std::max(largest, std::isinf(x) ? 0 : std::abs(x));
        for (size_t i = 0; i < e.values.size(); ++i) {
          const double x = a.values[i];
          if (x == e.values[i] || std::abs(x - e.values[i]) <= tolerance * largest) continue;
          FAIL() << name << "[" << i << "] is " << x << " and not " << e.values[i] << ", with "
                 << instructions->name << " and floats of " << size_of(dtype) << " bytes";
        }
      });
    }
  }
}

void add_random_masks(AttentionCase& test) {
  const AttentionSizes& n = test.n;
  AttentionSpec& spec = test.spec;
  spec.causal = test.one_in(2);
  if (test.one_in(4)) spec.window_left = test.between(0, n.keys);
  if (test.one_in(5)) spec.window_right = test.between(0, n.keys / 2);
  if (test.one_in(4)) spec.query_offset = test.between(0, n.keys);
  if (test.one_in(6)) spec.key_offset = test.between(0, n.queries);
  const auto length = [&] { return test.one_in(3) ? 1 : test.between(2, 150); };
  if (test.one_in(5))
    test.add(kStarts, test.runs({n.batch, n.queries}, DType::kInt64, -9, n.keys + 9, length()));
  if (test.one_in(3)) {
    test.add(kQueryDocuments, test.runs({n.batch, n.queries}, DType::kInt64, -1, 2, length()));
    test.add(kKeyDocuments, test.runs({n.batch, n.keys}, DType::kInt64, -1, 2, length()));
    // These differ only above their low 32 bits.
    for (const AttentionInput input : {kQueryDocuments, kKeyDocuments}) {
      for (double& document : test.optional[input].values) document *= 0x1p40;
    }
  }
  if (test.one_in(3))
    test.add(kKeyMask, test.runs({n.batch, n.keys}, DType::kBool, 0, 2, length()));
  const auto broadcast = [&] {
    return Shape{test.one_in(2) ? 1 : n.batch, test.one_in(2) ? 1 : n.heads,
                 test.one_in(3) ? 1 : n.queries, n.keys};
  };
  if (test.one_in(4)) test.add(kMask, test.runs(broadcast(), DType::kBool, 0, 1, length()));
  if (test.one_in(3)) {
    TestOperand bias = test.numbers(broadcast());
    const TestOperand is_finite = test.runs(bias.view.shape, DType::kBool, 0, 4, length());
    const double shift = test.one_in(4) ? -40 : 0;
    for (size_t i = 0; i < bias.values.size(); ++i)
      bias.values[i] += is_finite.values[i] == 0 ? kMinusInfinity : shift;
    test.add(kBias, bias);
    spec.bias_gradient = !test.one_in(4);
  }
}

AttentionCase random_attention(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_of = [&](std::vector<int64_t> sizes) { return sizes[random() % sizes.size()]; };
  AttentionSizes n{.batch = one_of({1, 2}),
                   .queries = one_of({1, 5, 32, 49, 70, 290}),
                   .keys = one_of({1, 7, 64, 131, 290}),
                   .key_heads = one_of({1, 1, 2}),
                   .width = one_of({1, 6, 16, 21, 32, 80}),
                   .value_width = one_of({1, 8, 19, 32})};
  n.heads = n.key_heads * one_of({1, 2});
  if (n.queries * n.keys > 20000) n.batch = n.key_heads = 1;
  AttentionCase test(n, seed);
  add_random_masks(test);
  if (test.one_in(4)) test.spec.softcap = test.one_in(2) ? 0.25 : 30;
  if (test.one_in(4)) test.add(kSinks, test.numbers({n.heads}));
  if (test.one_in(3)) {
    test.spec.dropout_p = test.one_in(10) ? 1 : test.between(1, 8) / 10.0;
    test.add(kDropoutRows,
             test.runs({n.batch, n.heads, n.queries}, DType::kInt64, 0, int64_t{1} << 40, 1));
    test.add(kDropoutSeed, TestOperand({2}, 0, DType::kInt64));
    test.optional[kDropoutSeed].values = {-0x1.23456789abcdp61, 0x1.00000007p33};
  }
  // The loss ignores the last queries, as it does padding.
  if (test.one_in(4)) {
    std::vector<double>& incoming = test.dy.values;
    std::fill(incoming.begin() + test.between(0, std::ssize(incoming)), incoming.end(), 0);
  }
  return test;
}

void check_random_descriptions(uint64_t first_seed, uint64_t count) {
  for (uint64_t seed = first_seed; seed < first_seed + count; ++seed) {
    SCOPED_TRACE(seed);
    AttentionCase test = random_attention(seed);
    check_against_formulas(test);
  }
}

TEST(CpuAttention, RandomDescriptionsMatchTheFormulas) { check_random_descriptions(0, 100); }

TEST(CpuAttention, ManyRandomDescriptionsMatchTheFormulas) { check_random_descriptions(100, 2000); }

TEST(CpuAttention, SurvivesScoresThatExpCannotHold) {
  AttentionCase test({.queries = 40, .keys = 140, .width = 21}, 0);
  test.spec.scale = 60;
  check_against_formulas(test);
}

// `transformers` masks by such a bias. Left padding hides every key, and the weights are then
// equal.
TEST(CpuAttention, ABiasThatSwallowsTheScoresGivesEqualWeights) {
  AttentionCase test({.queries = 3, .keys = 150}, 0);
  test.add(kBias, test.numbers({1, 1, 3, 150}));
  std::fill_n(test.optional[kBias].values.begin(), 150, std::numeric_limits<float>::lowest());
  test.spec.bias_gradient = true;
  check_against_formulas(test);
}

TEST(CpuAttention, NansInPaddingGoNowhere) {
  AttentionCase test({.queries = 70, .keys = 70}, 0);
  test.spec.causal = true;
  test.add(kKeyMask, TestOperand({1, 70}, 0, DType::kBool));
  for (int64_t j = 0; j < 70; ++j) {
    const bool is_real = j >= 5 && j != 40 && j < 66;
    test.optional[kKeyMask].at({0, j}) = is_real;
    if (!is_real)
      test.k.at({0, j}) = test.v.at({0, j}) = j % 2 == 0 ? std::nan("") : kMinusInfinity;
    if (j < 5) test.q.at({0, j}) = test.dy.at({0, j}) = std::nan("");
  }
  check_against_formulas(test);
}

TEST(CpuAttention, ANanKeyReachesJustTheQueriesThatSeeIt) {
  AttentionCase test({.queries = 50, .keys = 50}, 0);
  test.spec.causal = true;
  test.spec.window_left = 20;
  test.k.at({0, 10}) = std::nan("");
  std::ranges::fill(test.dy.values, 0);
  for (const simd::InstructionSet* instructions : simd::instruction_sets()) {
    AttentionResults results = test.by_kernel(DType::kFloat32, *instructions, 1);
    for (int64_t i = 0; i < 50; ++i)
      EXPECT_EQ(std::isnan(results.y.at({0, i})), i >= 10 && i <= 30);
    EXPECT_TRUE(std::isnan(results.dq.at({0, 10})));
  }
}

// How many pairs of a query and a key the forward and backward passes compute, on average.
double computed_pairs(AttentionCase& test) {
  static int64_t multiplications;
  multiplications = 0;
  simd::InstructionSet counting = simd::kPortable;
  counting.floats.multiply = [](const MatmulSize& size, const Matrix<float>& a,
                                const Matrix<float>& b, const Matrix<float>& addend,
                                const Matrix<float>& c) {
    multiplications += size.m * size.n * size.k;
    simd::kPortable.floats.multiply(size, a, b, addend, c);
  };
  test.by_kernel(DType::kFloat32, counting, 1);
  constexpr double kMatmuls = 2 + 5;
  return multiplications / (kMatmuls * test.n.width);
}

// A block of queries may reach past a document's or a window's edge by its own length.
TEST(CpuAttention, WorkFollowsTheDocumentsSquaresOrTheWindow) {
  constexpr int64_t kDocument = 300;
  for (const int64_t length : {3 * kDocument, 30 * kDocument}) {
    const double seen = length * (kDocument + 1) / 2.0;
    for (const char* form : {"documents", "starts", "window"}) {
      SCOPED_TRACE(form);
      AttentionCase test({.queries = length, .keys = length}, 0);
      test.spec.causal = true;
      TestOperand starts({1, length}, 0, DType::kInt64);
      for (int64_t i = 0; i < length; ++i) starts.at({0, i}) = i - i % kDocument;
      if (form == std::string_view("window")) {
        test.spec.window_left = kDocument / 2;
      } else if (form == std::string_view("starts")) {
        test.add(kStarts, starts);
      } else {
        test.add(kQueryDocuments, starts);
        test.add(kKeyDocuments, starts);
      }
      EXPECT_NEAR(computed_pairs(test), seen, length * simd::kQueryBlock);
    }
  }
}

TEST(CpuAttention, ScratchIsLinearInTheLength) {
  const auto bytes = [](int64_t length) {
    const View heads = dense_view(0, {DType::kFloat32, {1, length, 1, 32}});
    return AttentionSpan<float>::scratch_bytes(
        {.kind = kAttentionGradCall, .inputs = {heads, heads, heads}});
  };
  EXPECT_LE(bytes(40960), 10 * bytes(4096));
}

TEST(CpuAttention, AnyNumberOfThreadsGivesTheSameBits) {
  const simd::InstructionSet& fastest = *simd::instruction_sets().front();
  for (const Shape& bias : {Shape{}, Shape{1, 2, 600, 600}, Shape{2, 1, 1, 600}}) {
    AttentionCase test({.batch = 2, .queries = 600, .keys = 600, .heads = 2}, 0);
    test.spec.causal = true;
    test.spec.bias_gradient = !bias.empty();
    if (!bias.empty()) test.add(kBias, test.numbers(bias));
    AttentionResults alone = test.by_kernel(DType::kFloat32, fastest, 1);
    AttentionResults shared = test.by_kernel(DType::kFloat32, fastest, 5);
    for_each_result(shared, alone, [](const char* name, TestOperand& a, TestOperand& b) {
      EXPECT_TRUE(a.values == b.values) << name;
    });
  }
}

TEST(CpuAttention, AShardOfTheSamplesAndHeadsGetsTheSameBits) {
  AttentionCase whole({.batch = 2, .queries = 530, .keys = 530, .heads = 4, .key_heads = 2}, 0);
  AttentionCase shard({.queries = 530, .keys = 530, .heads = 2}, 0);
  whole.spec.causal = shard.spec.causal = true;
  // Visits the shard's elements beside those of the whole's last sample and last heads.
  const auto for_each_element = [](TestOperand& part, TestOperand& all, const auto& visit) {
    const Shape& shape = part.view.shape;
    for (int64_t i = 0; i < element_count(shape); ++i) {
      const int64_t position = i / shape[3] / shape[2];
      const int64_t head = i / shape[3] % shape[2];
      visit(part.at({0, position, head, i % shape[3]}),
            all.at({1, position, shape[2] + head, i % shape[3]}));
    }
  };
  for (const auto input :
       {&AttentionCase::q, &AttentionCase::k, &AttentionCase::v, &AttentionCase::dy})
    for_each_element(shard.*input, whole.*input, [](double& to, double from) { to = from; });
  const simd::InstructionSet& fastest = *simd::instruction_sets().front();
  AttentionResults part = shard.by_kernel(DType::kFloat32, fastest, 3);
  AttentionResults all = whole.by_kernel(DType::kFloat32, fastest, 2);
  for_each_result(part, all, [&](const char* name, TestOperand& a, TestOperand& b) {
    if (a.view.shape.size() == 4)
      for_each_element(a, b, [&](double x, double y) { ASSERT_EQ(x, y) << name; });
  });
}

}  // namespace
}  // namespace shardwright::internal
