// What an expansion reads of its node.
#include <fmt/format.h>

#include "models/onnx/operators.h"

namespace shardwright::internal::onnx {

const Tensor& Use::operator[](size_t slot) const {
  if (!has(slot)) throw ValueError(fmt::format("it needs its input {}", slot));
  return inputs[slot];
}

Operand Use::beside(size_t slot, const Tensor& other) const {
  const Tensor& x = (*this)[slot];
  const Node& node = TensorAccess::ir(x)->producer(TensorAccess::value(x));
  if (node.op->name != "Full" || element_count(x.shape()) != 1 || x.ndim() > other.ndim() ||
      !is_float(other.dtype()))
    return x;
  return operand_of(number_in(node.attrs, "value"));
}

bool Use::has(const std::string& name) const {
  const auto declared = schema_.attributes.find(name);
  return attributes_.contains(name) ||
         (declared != schema_.attributes.end() && declared->second.fallback);
}

const Attribute& Use::attribute(const std::string& name) {
  if (!has(name)) throw ValueError(fmt::format("it needs the attribute \"{}\"", name));
  read_.insert(name);
  if (!attributes_.contains(name))
    attributes_[name] = as_attribute(*schema_.attributes.at(name).fallback);
  return attributes_.at(name);
}

std::string Use::choice(const std::string& name, const std::vector<std::string_view>& choices) {
  return choice_in({{name, get<std::string>(name, std::string(choices[0]))}}, name, choices);
}

const Array& Use::array(const std::string& name) {
  const auto& stored = std::get<Stored>(attribute(name));
  require(stored.array != nullptr, stored.problem);
  return *stored.array;
}

Array Use::known(size_t slot) const {
  const Tensor& x = (*this)[slot];
  try {
    return constants_.value_of(x, Constants::From::kExamples);
  } catch (const ValueError& error) {
    throw ValueError(fmt::format("its input \"{}\" must be known when importing, but {}",
                                 schema_.inputs.at(slot).name, error.what()));
  }
}

Array Use::number(size_t slot) const {
  Array value = known(slot);
  require(value.size() == 1,
          fmt::format("its input \"{}\" must be one number", schema_.inputs.at(slot).name));
  return value;
}

Shape Use::integers(const std::string& name, size_t slot) {
  return has(slot) ? integers(slot) : get<Shape>(name, {});
}

int64_t Use::decided(const Tensor& tensor, std::string_view what) const {
  require(element_count(tensor.shape()) == 1, fmt::format("its {} must be one number", what));
  try {
    return constants_.value_of(tensor, Constants::From::kConstants).values_as<int64_t>()[0];
  } catch (const ValueError& error) {
    throw ValueError(fmt::format(
        "control flow that depends on data is not supported, since a plan is fixed. Its {} is not "
        "constant: {}. Where chooses between results that are both computed",
        what, error.what()));
  }
}

void Use::check_all_read() const {
  for (const auto& [name, value] : attributes_) {
    if (read_.contains(name) || name == "consumed_inputs") continue;
    throw ValueError(fmt::format("its attribute \"{}\" is not supported here", name));
  }
}

void require(bool condition, std::string_view otherwise) {
  if (!condition) throw ValueError(std::string(otherwise));
}

Tensor slice_at(const Tensor& x, int64_t axis, int64_t index) {
  return ops::squeeze(ops::narrow(x, axis, index, 1), {axis});
}

Axes axes_from(int64_t first, const Tensor& x) {
  Axes axes;
  for (int64_t d = first; d < x.ndim(); ++d) axes.push_back(d);
  require(!axes.empty(), fmt::format("its input has shape {}, but needs over {} dimensions",
                                     to_string(x.shape()), first));
  return axes;
}

}  // namespace shardwright::internal::onnx
