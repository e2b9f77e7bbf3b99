#include "models/hf/adapter.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/base/promotion.h"
#include "models/hf/record.h"

namespace shardwright::internal::hf {
namespace {

std::string module_of(models::Family family, const std::string& parameter) {
  return layer_of(key_of(family, usual_prefix(family), layer_of(parameter) + ".weight").name);
}

}  // namespace

Array merged(const Array& weight, const Array& a, const Array& b, double scale) {
  const Shape& shape = weight.shape();
  if (shape.size() != 2 || a.shape().size() != 2 || a.shape()[0] != shape[0] ||
      b.shape() != Shape{a.shape()[1], shape[1]})
    throw ValueError("an adapter's matrices do not fit their weight");
  const int64_t rank = a.shape()[1];
  const int64_t width = shape[1];
  const std::vector<double> left = a.values();
  const std::vector<double> right = b.values();
  Array sum(widen(weight.dtype()), shape);
  for (int64_t row = 0; row < shape[0]; ++row) {
    const Box box = {{row, row + 1}, {0, width}};
    std::vector<double> values = weight.slice(box).values_as<double>();
    for (int64_t r = 0; r < rank; ++r) {
      const double factor = left[row * rank + r] * scale;
      for (int64_t i = 0; i < width; ++i) values[i] += factor * right[r * width + i];
    }
    sum.assign(box, Array::of({1, width}, values).cast(sum.dtype()));
  }
  return sum;
}

std::string adapter_key(models::Family family, const std::string& parameter) {
  const std::string module = module_of(family, parameter);
  const char side = parameter.ends_with(kLoraA) ? 'A' : 'B';
  return layer_of(parameter) == "embed"
             ? fmt::format("base_model.model.{}.lora_embedding_{}", module, side)
             : fmt::format("base_model.model.{}.lora_{}.weight", module, side);
}

std::string base_layer_key(models::Family family, const std::string& layer) {
  return fmt::format("base_model.model.{}.base_layer.weight", module_of(family, layer + ".weight"));
}

std::string adapter_config(const nlohmann::json& record, models::Family family,
                           const std::vector<std::string>& parameters) {
  const nlohmann::json& lora = record.at("lora");
  nlohmann::json config = {{"peft_type", "LORA"},
                           {"task_type", "CAUSAL_LM"},
                           {"base_model_name_or_path", record.value("name", record.at("folder"))},
                           {"r", lora.at("rank")},
                           {"lora_alpha", lora.at("alpha")},
                           {"lora_dropout", lora.at("dropout")},
                           {"bias", "none"},
                           {"fan_in_fan_out", family == models::Family::kGpt2},
                           {"inference_mode", true}};
  if (const std::string commit = origin_in(record.dump()).commit; !commit.empty())
    config["revision"] = commit;
  for (const std::string& name : parameters) {
    if (name.ends_with(kLoraA)) config["target_modules"].push_back(module_of(family, name));
  }
  return config.dump(2) + "\n";
}

}  // namespace shardwright::internal::hf
