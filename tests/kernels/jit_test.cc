// Compiled CPU code: its math, its random numbers and its reach.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "core/base/error.h"
#include "core/base/random.h"
#include "core/expr/evaluate.h"
#include "kernels/generate.h"
#include "tests/kernels/generated_cases.h"
#include "tests/kernels/generated_harness.h"
#include "tests/kernels/scoped_variable.h"

namespace shardwright::internal::codegen {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr std::array kFunctions = {Code::kExp, Code::kTanh, Code::kLog,  Code::kErf,
                                   Code::kSin, Code::kCos,  Code::kSqrt, Code::kPow};

// Special values, every order of magnitude, and a fine sweep of exp's whole range.
std::vector<double> arguments_to_try() {
  std::vector<double> values = {0, kInf, std::nan(""), 88.72, 88.73, 103.9, 104.1};
  for (double x = 1e-44; x < 1e38; x *= 1.37) values.push_back(x);
  for (int k = 1; k < 8000; ++k) values.push_back(k * 0.01379);
  for (size_t k = values.size(); k-- > 0;) values.push_back(-values[k]);
  return values;
}

template <typename T>
void check_functions(DType type) {
  const std::vector<double> values = arguments_to_try();
  const std::vector<Call> calls{make_call({{type, {std::ssize(values)}}}, [&](Body& b) {
    const Expr i = b.index(std::ssize(values));
    const Expr x = b.load(0, {i});
    for (const Code code : kFunctions) {
      b.store({i}, code == Code::kPow ? binary(code, x, like(x, 2.5)) : unary(code, x), type);
    }
  })};
  Buffers got(calls[0]);
  for (size_t k = 0; k < values.size(); ++k) got.set(calls[0].inputs[0], k, values[k]);
  Buffers want = got;
  compile(calls)[0]->launch(got.operands());
  evaluate(calls[0], want.operands());
  for (size_t f = 0; f < kFunctions.size(); ++f) {
    for (size_t k = 0; k < values.size(); ++k) {
      const double a = got.get(calls[0].outputs[f], k);
      const double b = want.get(calls[0].outputs[f], k);
      if (a == b || (std::isnan(a) && std::isnan(b))) continue;
      ASSERT_TRUE(std::isfinite(b)) << describe(kFunctions[f]) << " of " << values[k];
      const double unit = std::abs(b) * std::numeric_limits<T>::epsilon();
      ASSERT_NEAR(a, b, 4 * unit + std::numeric_limits<T>::denorm_min())
          << describe(kFunctions[f]) << " of " << values[k];
    }
  }
}

TEST(Jit, FunctionsAreWithinAFewUnitsInTheLastPlace) {
  check_functions<float>(DType::kFloat32);
  check_functions<double>(DType::kFloat64);
}

// Loops of these lengths are scalar, or use vectors of each width.
TEST(Jit, AFunctionHasTheSameBitsInALoopOfAnyLength) {
  constexpr int64_t kCount = 256;
  constexpr std::array kAll = {Code::kExp, Code::kTanh,  Code::kLog,   Code::kErf,
                               Code::kSin, Code::kCos,   Code::kTan,   Code::kAtan,
                               Code::kPow, Code::kAtan2, Code::kLog1p, Code::kExpm1};
  for (const DType type : {DType::kFloat32, DType::kFloat64}) {
    std::vector<Call> calls;
    for (const int64_t length : {kCount, 1L, 2L, 4L, 8L}) {
      calls.push_back(make_call({{type, {length}}}, [&](Body& b) {
        const Expr i = b.index(length);
        const Expr x = b.load(0, {i});
        for (const Code code : kAll) {
          const bool takes_two = code == Code::kPow || code == Code::kAtan2;
          b.store({i}, takes_two ? binary(code, x, x * x) : unary(code, x), type);
        }
      }));
    }
    const std::vector<std::shared_ptr<Kernel>> kernels = compile(calls);
    const auto results = [&](size_t c) {
      std::vector<double> all;
      const int64_t length = calls[c].inputs[0].shape[0];
      Buffers buffers(calls[c]);
      for (int64_t first = 0; first < kCount; first += length) {
        for (int64_t k = 0; k < length; ++k)
          buffers.set(calls[c].inputs[0], k, 0.0137 * static_cast<double>(first + k + 1));
        kernels[c]->launch(buffers.operands());
        for (int64_t k = 0; k < length; ++k) {
          for (const View& output : calls[c].outputs) all.push_back(buffers.get(output, k));
        }
      }
      return all;
    };
    for (size_t c = 1; c < calls.size(); ++c) EXPECT_EQ(results(c), results(0)) << c;
  }
}

TEST(Jit, RandomNumbersHaveTheReferenceBits) {
  constexpr int64_t kKey = -0x123456789abcdef;
  constexpr int64_t kFirst = (int64_t{1} << 32) - 500;
  const std::vector<Call> calls{make_call({}, [](Body& b) {
    const Expr i = b.index(1003);
    const TermList args{b.integer(kKey).id, argument(b, 0).id, (i + b.integer(kFirst)).id};
    for (const Code code : {Code::kUniform, Code::kNormal}) {
      b.store({i}, b.add({code, DType::kFloat64, args}), DType::kFloat64);
    }
  })};
  Buffers buffers(calls[0]);
  compile(calls)[0]->launch(buffers.operands());
  for (int64_t i = 0; i < 1003; ++i) {
    ASSERT_EQ(buffers.get(calls[0].outputs[0], i), random_uniform(kKey, 3, kFirst + i));
    ASSERT_EQ(buffers.get(calls[0].outputs[1], i), random_normal(kKey, 3, kFirst + i));
  }
}

TEST(Jit, ConstantsAndRoundingToBFloat16AreExact) {
  const std::vector<double> values = {1.00390625, 1.01171875, 1.0039064, -3.4e38,
                                      1e-40,      -0.0,       kInf,      std::nan("")};
  const std::vector<Call> calls{make_call({{DType::kFloat32, {8}}}, [](Body& b) {
    const Expr i = b.index(8);
    b.store({i}, b.load(0, {i}), DType::kBFloat16);
    b.store({i}, b.integer(std::numeric_limits<int64_t>::min()), DType::kInt64);
    b.store({i}, b.integer(int64_t{1} << 30) * i, DType::kInt64);
    b.store({i}, b.constant(0.1, DType::kFloat64), DType::kFloat64);
    b.store({i}, b.constant(-1e300, DType::kFloat32), DType::kFloat32);
  })};
  Buffers start(calls[0]);
  for (size_t k = 0; k < values.size(); ++k) start.set(calls[0].inputs[0], k, values[k]);
  expect_correct(calls[0], *compile(calls)[0], start, 0);
}

// The first and last rows of logits [48, 1024, 50257]. No page between them is ever touched.
TEST(Jit, TheLastRowOfHugeLogitsEqualsThatRowAlone) {
  constexpr int64_t kVocabulary = 50257;
  constexpr int64_t kLastRow = (48 * 1024 - 1) * kVocabulary;
  const Call near = cross_entropy({2, kVocabulary});
  std::vector<Call> far{near};
  far[0].inputs[0].strides[0] = far[0].outputs[0].strides[0] = kLastRow;
  const int64_t bytes = reach(far[0].inputs[0]);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "cannot reserve 10 GB of addresses";
  const std::shared_ptr<void> mapping(memory, [&](void* start) { munmap(start, bytes); });
  float* const last_row = static_cast<float*>(memory) + kLastRow;

  Buffers expected(near);
  evaluate(near, expected.operands());
  const auto check = [&](const std::function<void(const Operands&)>& run) {
    Buffers buffers(near);
    for (int j = 0; j < kVocabulary; ++j)
      last_row[j] = buffers.get(near.inputs[0], kVocabulary + j);
    Operands operands = buffers.operands();
    operands.inputs[0] = operands.outputs[0] = static_cast<std::byte*>(memory);
    run(operands);
    EXPECT_NEAR(buffers.get(near.outputs[1], 1), expected.get(near.outputs[1], 1), 1e-5);
    EXPECT_NEAR(last_row[kVocabulary - 1], expected.get(near.outputs[0], 2 * kVocabulary - 1),
                1e-10);
  };
  check([&](const Operands& operands) { compile(far)[0]->launch(operands); });
  check([&](const Operands& operands) { interpret(far[0], DeviceKind::kCuda, operands); });
}

TEST(Jit, AMissingOrFailingCompilerIsNamed) {
  const auto compile_one = [] { compile({bias_gelu({2, 2})}); };
  ScopedVariable compiler("SHARDWRIGHT_CC", "no-such-compiler");
  EXPECT_THAT(compile_one, ThrowsMessage<Error>(AllOf(HasSubstr("\"no-such-compiler\""),
                                                      HasSubstr("SHARDWRIGHT_CC"))));
  compiler.set("false");
  EXPECT_THAT(compile_one, ThrowsMessage<Error>(HasSubstr("\"false\" failed")));
}

}  // namespace
}  // namespace shardwright::internal::codegen
