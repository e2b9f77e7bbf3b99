// How a call's arguments find their overload.
#include "core/op/catalog.h"

#include <gmock/gmock.h>

#include "core/graph/graph.h"
#include "core/op/op.h"

namespace shardwright::internal {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

const Callable& find(const std::vector<Callable>& callables, const std::string& name) {
  return *std::find_if(callables.begin(), callables.end(),
                       [&](const Callable& callable) { return callable.name == name; });
}

Given integer(int64_t value) { return Attr(value); }

class Overloads : public ::testing::Test {
 protected:
  static Tensor function(const std::string& name, const Arguments& arguments) {
    return call(find(catalog().functions, name), arguments).at(0);
  }

  Graph graph_;
  Tensor x_ = graph_.input("x", {2, 3, 4});
};

TEST_F(Overloads, EveryParameterNamesAnInputOrIsASetting) {
  for (const auto* callables : {&catalog().functions, &catalog().methods}) {
    for (const Callable& callable : *callables) {
      for (const Overload& overload : callable.overloads) {
        const auto inputs =
            std::count_if(overload.parameters.begin(), overload.parameters.end(),
                          [](const Parameter& parameter) { return parameter.kind <= Kind::kRest; });
        EXPECT_EQ(inputs, overload.op->input_names.size()) << describe(callable.name, overload);
      }
    }
  }
}

TEST_F(Overloads, ANumberAndATensorPickDifferentOps) {
  EXPECT_EQ(function("le", {{x_, Attr(2.5)}}).primitive().name(), "LessEqualScalar");
  EXPECT_EQ(function("le", {{x_, x_}}).primitive().name(), "LessEqual");
}

TEST_F(Overloads, AMisfitListsThemAtTheUsersLine) {
  const Arguments arguments = {{x_, Attr(std::string("two"))}, {}, Location("train.py", 7)};
  EXPECT_THAT(
      [&] { function("less_equal", arguments); },
      ThrowsMessage<TypeError>(AllOf(HasSubstr("train.py:7: less_equal(Tensor, str)"),
                                     HasSubstr("other: number"), HasSubstr("other: Tensor"))));
  EXPECT_THAT(
      [&] {
        function("softmax", {{x_}, {{"axsi", integer(0)}}});
      },
      ThrowsMessage<TypeError>(HasSubstr("`axsi` is unknown")));
}

TEST_F(Overloads, NumPysAndPyTorchsKeywordsAreOne) {
  EXPECT_EQ(function("sum", {{x_}, {{"axis", integer(1)}, {"keepdims", Attr(true)}}}).shape(),
            Shape({2, 1, 4}));
  EXPECT_EQ(function("sum", {{x_}, {{"dim", integer(1)}, {"keepdim", Attr(true)}}}).shape(),
            Shape({2, 1, 4}));
  EXPECT_THROW(function("sum", {{x_}, {{"dim", integer(1)}, {"axis", integer(0)}}}), TypeError);
}

TEST_F(Overloads, ALastListMayBeSpreadOut) {
  EXPECT_EQ(function("reshape", {{x_, integer(4), integer(-1)}}).shape(), Shape({4, 6}));
}

TEST_F(Overloads, SettingsMayComeWithTheInputs) {
  const Primitive reshape = construct(find(catalog().classes, "Reshape"), {});
  const Tensor y = internal::apply(reshape, Arguments{{x_, Attr(Shape{6, 4})}}).at(0);
  EXPECT_EQ(y.shape(), Shape({6, 4}));
  reshape.set_prim_instance_name("flat");
  EXPECT_EQ(y.primitive().instance_name(), "flat");
  EXPECT_THAT([&] { internal::apply(reshape, Arguments{{x_}}); },
              ThrowsMessage<TypeError>(HasSubstr("`shape` is missing")));
}

}  // namespace
}  // namespace shardwright::internal
