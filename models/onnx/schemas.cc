#include "models/onnx/schemas.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace shardwright {
namespace internal::onnx {
namespace {

using Json = nlohmann::json;

constexpr const char* kSchemas =
#include "models/onnx/schemas.inc"
    ;

std::vector<Schema::Parameter> parameters_of(const Json& list, const Json& types) {
  std::vector<Schema::Parameter> all;
  for (const Json& entry : list) {
    const std::string name = entry[0];
    Schema::Parameter& made =
        all.emplace_back(Schema::Parameter{name.substr(0, name.find_first_of(".?*")),
                                           entry[1],
                                           {},
                                           name.ends_with('?'),
                                           name.ends_with('*')});
    for (int bit = 0; bit <= static_cast<int>(DType::kFloat64); ++bit) {
      if ((types[made.type].get<int>() >> bit & 1) != 0)
        made.dtypes.push_back(static_cast<DType>(bit));
    }
  }
  return all;
}

Schema::Attribute schema_attribute(const Json& entry) {
  Schema::Attribute made{entry[0], entry.size() > 1 && entry[1].is_null()};
  if (entry.size() == 1 || made.required) return made;
  if (made.kind == "int") made.fallback = entry[1].get<int64_t>();
  if (made.kind == "float") made.fallback = entry[1].get<double>();
  if (made.kind == "string") made.fallback = entry[1].get<std::string>();
  if (made.kind == "ints") made.fallback = entry[1].get<Shape>();
  return made;
}

struct Table {
  Table() {
    const Json all = Json::parse(kSchemas);
    opset = all["opset"];
    for (const Json& row : all["rows"]) {
      Schema schema{row[0], row[1], parameters_of(row[2], row[5]), parameters_of(row[3], row[5])};
      for (const auto& [name, entry] : row[4].items())
        schema.attributes[name] = schema_attribute(entry);
      by_name[row[0]].push_back(std::move(schema));
    }
  }

  int64_t opset = 0;
  std::map<std::string, std::vector<Schema>> by_name;  // Oldest first.
};

const Table& table() {
  static const Table kTable;
  return kTable;
}

// The last one stands for all the rest if it is variadic.
const Schema::Parameter& parameter_at(const std::vector<Schema::Parameter>& list, size_t slot,
                                      const char* side) {
  if (slot < list.size()) return list[slot];
  if (!list.empty() && list.back().variadic) return list.back();
  throw ValueError(fmt::format("it has over {} {}", list.size(), side));
}

void check_attributes(const Schema& schema, const Attributes& attributes) {
  // In the order of Attribute.
  constexpr std::array kKinds = {"another kind", "int",     "float",  "string", "ints",
                                 "floats",       "strings", "tensor", "graph",  "a reference"};
  for (const auto& [name, value] : attributes) {
    const auto declared = schema.attributes.find(name);
    if (declared == schema.attributes.end())
      throw ValueError(fmt::format("it has no attribute \"{}\" in this opset", name));
    if (value.index() == 0 && declared->second.kind == "sparse_tensor")
      throw ValueError("sparse tensors are not supported");
    if (declared->second.kind != kKinds.at(value.index())) {
      throw ValueError(fmt::format("its attribute \"{}\" must be {}, not {}", name,
                                   declared->second.kind, kKinds.at(value.index())));
    }
  }
  for (const auto& [name, declared] : schema.attributes) {
    if (declared.required && !attributes.contains(name))
      throw ValueError(fmt::format("it needs the attribute \"{}\"", name));
  }
}

}  // namespace

const Schema* find_schema(const std::string& op, int64_t opset) {
  const auto versions = table().by_name.find(op);
  if (versions == table().by_name.end() || opset > table().opset) return nullptr;
  const auto later = std::ranges::upper_bound(versions->second, opset, {}, &Schema::since);
  return later == versions->second.begin() ? nullptr : &*std::prev(later);
}

std::vector<std::optional<DType>> check_against(const Schema& schema,
                                                const std::vector<Tensor>& inputs,
                                                const Attributes& attributes, size_t outputs) {
  check_attributes(schema, attributes);
  // The operands of a graph may each have their own type.
  const bool has_graph = std::ranges::any_of(
      schema.attributes, [](const auto& one) { return one.second.kind == "graph"; });
  std::map<std::string, DType> bound;
  for (size_t slot = 0; slot < std::max(inputs.size(), schema.inputs.size()); ++slot) {
    const Schema::Parameter& input = parameter_at(schema.inputs, slot, "inputs");
    if (has_graph && input.variadic) break;
    if (slot >= inputs.size() || !inputs[slot]) {
      if (input.optional) continue;
      throw ValueError(fmt::format("it needs the input \"{}\"", input.name));
    }
    const DType dtype = inputs[slot].dtype();
    if (std::ranges::count(input.dtypes, dtype) == 0) {
      std::vector<std::string> names;
      for (const DType allowed : input.dtypes) names.push_back(to_string(allowed));
      throw ValueError(fmt::format("its input \"{}\" is {}, but must be one of {}", input.name,
                                   to_string(dtype), fmt::join(names, ", ")));
    }
    if (const DType first = bound.try_emplace(input.type, dtype).first->second; first != dtype) {
      throw ValueError(fmt::format("its input \"{}\" is {}, but must be {}, like an earlier one",
                                   input.name, to_string(dtype), to_string(first)));
    }
  }
  std::vector<std::optional<DType>> types;
  for (size_t k = 0; k < outputs; ++k) {
    const auto found = bound.find(parameter_at(schema.outputs, k, "outputs").type);
    types.push_back(found == bound.end() ? std::nullopt : std::optional(found->second));
  }
  return types;
}

Attribute as_attribute(const Attr& attr) {
  return std::visit(
      []<typename T>(const T& value) -> Attribute {
        if constexpr (std::is_same_v<T, bool>) {
          return int64_t{value};
        } else if constexpr (std::is_same_v<T, DType> || std::is_same_v<T, uint64_t>) {
          return {};
        } else {
          return value;
        }
      },
      attr);
}

}  // namespace internal::onnx

int64_t onnx::latest_opset() { return internal::onnx::table().opset; }

}  // namespace shardwright
