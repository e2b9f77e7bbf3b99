#include "tests/oracle/op_cases.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/graph/index.h"
#include "core/op/catalog.h"
#include "core/op/op.h"
#include "parallel/planned.h"
#include "tests/files.h"

namespace shardwright::internal {
namespace {

using Json = nlohmann::json;

Given decode(const Json& value, const Tensors& tensors) {
  if (value.is_null()) return {};
  if (value.is_boolean()) return Attr(value.get<bool>());
  if (value.is_string()) return Attr(value.get<std::string>());
  if (value.is_number_unsigned() && value.get<int64_t>() < 0) return Attr(value.get<uint64_t>());
  if (value.is_number()) return Attr(value.get<int64_t>());
  if (value.contains("float"))
    return Attr(std::strtod(value["float"].get<std::string>().c_str(), nullptr));
  if (value.contains("dtype")) return Attr(dtype_named(value["dtype"].get<std::string>()));
  if (value.contains("tensor")) return tensors.at(value["tensor"]);
  if (value.empty() || value[0].is_number()) return Attr(value.get<Shape>());
  if (value[0].is_array()) {
    Pairs pairs;
    for (const Json& pair : value)
      pairs.flat.insert(pairs.flat.end(), {pair[0].get<int64_t>(), pair[1].get<int64_t>()});
    return pairs;
  }
  Tensors list;
  for (const Json& item : value) list.push_back(tensors.at(item.at("tensor")));
  return list;
}

Arguments arguments_of(const Json& call, const Tensors& tensors) {
  Arguments arguments;
  for (const Json& value : call["args"]) arguments.positional.push_back(decode(value, tensors));
  for (const auto& item : call["kwargs"].items()) {
    arguments.named.emplace_back(item.key(), decode(item.value(), tensors));
  }
  return arguments;
}

Subscript subscript_of(const Json& value, const Tensors& tensors) {
  if (value.is_null()) return NewAxis();
  if (value.is_number()) return value.get<int64_t>();
  if (value.contains("ellipsis")) return Ellipsis();
  if (value.contains("tensor")) return tensors.at(value["tensor"]);
  const auto part = [&](int i) {
    const Json& bound = value.at("slice")[i];
    return bound.is_null() ? std::nullopt : std::optional(bound.get<int64_t>());
  };
  return Slice{part(0), part(1), part(2).value_or(1)};
}

const Callable& find(const std::vector<Callable>& callables, const std::string& name) {
  for (const Callable& callable : callables) {
    if (callable.name == name) return callable;
  }
  throw Error("the catalog has no " + name);
}

Tensors replay(const Json& json, const Tensors& tensors) {
  const std::string callee = json["callee"];
  if (callee == "[]") {
    std::vector<Subscript> subscripts;
    for (size_t i = 1; i < json["args"].size(); ++i) {
      subscripts.push_back(subscript_of(json["args"][i], tensors));
    }
    return {ops::index(tensors.at(0), subscripts)};
  }
  const Arguments arguments = arguments_of(json, tensors);
  if (json.contains("class")) {
    return internal::apply(
        construct(find(catalog().classes, callee), arguments_of(json["class"], tensors)),
        arguments);
  }
  return call(callee[0] == '.' ? find(catalog().methods, callee.substr(1))
                               : find(catalog().functions, callee),
              arguments);
}

// A few roundings, as a share of a tensor's largest magnitude.
double tolerance_of(const Tensors& tensors) {
  const std::map<DType, double> shares = {
      {DType::kFloat16, 2e-3}, {DType::kBFloat16, 2e-2}, {DType::kFloat32, 1e-5}};
  double tolerance = 1e-13;
  for (const Tensor& tensor : tensors) {
    const auto found = shares.find(tensor.dtype());
    if (found != shares.end()) tolerance = std::max(tolerance, found->second);
  }
  return tolerance;
}

::testing::AssertionResult agrees(const Array& actual, const Array& expected, double tolerance) {
  if (is_float(expected.dtype())) {
    // The floor is for a result that is zero but for rounding.
    return is_near(actual, expected, tolerance * std::max(largest_magnitude(expected), 0.01));
  }
  if (actual == expected) return ::testing::AssertionSuccess();
  return is_near(actual, expected, 0) ? ::testing::AssertionFailure() << "the low bits differ"
                                      : is_near(actual, expected, 0);
}

}  // namespace

std::vector<std::string> op_families() {
  std::set<std::string> families;
  for (const auto& entry : std::filesystem::directory_iterator(test_data("oracle"))) {
    if (entry.path().extension() == ".json")
      families.insert(entry.path().stem().string().substr(4));
  }
  return {families.begin(), families.end()};
}

std::vector<OpCase> op_cases(const std::string& family) {
  const auto stored = std::make_shared<const Arrays>(stored_results("ops-" + family));
  const char* const only = std::getenv("ORACLE_CASE");
  std::vector<OpCase> cases;
  for (const Json& json : Json::parse(file_contents(test_data("oracle/ops-" + family + ".json")))) {
    if (only == nullptr || json["name"] == only)
      cases.push_back({json["name"], json.dump(), stored});
  }
  return cases;
}

// The parameter gives an optimizer something to train where no input has a gradient.
CaseGraph::CaseGraph(DType wide)
    : wide_(wide), outputs_{graph_.parameter("base", Array(wide, {}))} {}

Tensor CaseGraph::feed(const std::string& name, const Array& value) {
  feeds_[name] = value;
  return graph_.input(name, value.shape(), value.dtype(), std::nullopt);
}

Tensors CaseGraph::add(const OpCase& one) {
  SCOPED_TRACE(one.call);
  const Arrays& stored = *one.stored;
  const auto key = [&](const char* part, size_t i) {
    return fmt::format("{}/{}{}", one.name, part, i);
  };
  Tensors inputs;
  std::vector<size_t> trained;
  for (size_t i = 0; stored.contains(key("x", i)); ++i) {
    const Array& given = stored.at(key("x", i));
    const Array value = given.dtype() == DType::kFloat64 ? given.cast(wide_) : given;
    const bool trains = stored.contains(key("dx", i));
    if (trains) trained.push_back(i);
    // BatchNorm's running statistics must be buffers.
    const bool lasts = !trains && one.name.starts_with("batch_norm");
    inputs.push_back(trains  ? graph_.parameter(key("x", i), value)
                     : lasts ? graph_.buffer(key("x", i), value)
                             : feed(key("x", i), value));
  }
  Tensors results = replay(Json::parse(one.call), inputs);
  EXPECT_FALSE(stored.contains(key("y", results.size()))) << "too few results";

  const double tolerance = std::max(tolerance_of(inputs), tolerance_of(results));
  for (size_t i = 0; i < results.size(); ++i) {
    const Array& expected = stored.at(key("y", i));
    const bool narrowed = expected.dtype() == DType::kFloat64 && wide_ != DType::kFloat64;
    const bool asked = one.call.find("float64") != std::string::npos;
    EXPECT_EQ(to_string(results[i].dtype()),
              to_string(narrowed && !asked ? wide_ : expected.dtype()));
    EXPECT_EQ(results[i].shape(), expected.shape());
    values_[output_name(outputs_.size())] = {one.call, expected, tolerance};
    outputs_.push_back(results[i]);
    if (trained.empty() || !is_float(results[i].dtype()) || expected.size() == 0) continue;
    const Tensor dy = feed(key("dy", i), pattern(key("dy", i), results[i].shape()).cast(wide_));
    outputs_[0] = outputs_[0] + (results[i].astype(wide_) * dy).sum();
  }
  for (size_t i : trained) {
    gradients_[key("x", i)] = {one.call, stored.at(key("dx", i)), tolerance};
  }
  return results;
}

Plan CaseGraph::planned(PlanOptions options) const {
  options.optimizer = optim::SGD{};
  return plan(outputs_, options);
}

void CaseGraph::check(const DeviceFactory& make_device, const PlanOptions& options) const {
  // Rounding to bfloat16 makes and breaks ties, so only a smooth op can be held to this.
  const double least = options.precision == Precision::kBf16Mixed ? 6e-2 : 0;
  LocalJob job(planned(options), make_device);
  job.run(feeds_, false);
  const Arrays values = job.read(PortKind::kOutput);
  for (const auto& [name, expected] : values_) {
    EXPECT_TRUE(agrees(values.at(name), expected.value, std::max(expected.tolerance, least)))
        << expected.key;
  }
  Arrays gradients = job.read(PortKind::kGradient);
  for (const auto& [name, expected] : gradients_) {
    // An op such as Floor has no gradient, where PyTorch's is zero.
    gradients.try_emplace(name, wide_, expected.value.shape());
    EXPECT_TRUE(agrees(gradients.at(name), expected.value, std::max(expected.tolerance, least)))
        << "the gradient of " << name << " in " << expected.key;
  }
}

}  // namespace shardwright::internal
