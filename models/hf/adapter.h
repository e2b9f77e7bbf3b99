// LoRA's matrices in an export: merged into their weights, or as `peft` stores them.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "core/base/array.h"
#include "models/hf/names.h"

namespace shardwright::internal::hf {

constexpr std::string_view kLoraA = ".lora_a";
constexpr std::string_view kLoraB = ".lora_b";

inline bool is_adapter(const std::string& parameter) {
  return parameter.ends_with(kLoraA) || parameter.ends_with(kLoraB);
}

// "up" of "up.weight" or "up.lora_a".
inline std::string layer_of(const std::string& parameter) {
  return parameter.substr(0, parameter.rfind('.'));
}

// weight + a b * scale
Array merged(const Array& weight, const Array& a, const Array& b, double scale);

// `peft` stores both matrices transposed.
std::string adapter_key(models::Family family, const std::string& parameter);

// Where `peft` stores the weight of a layer, such as "embed", that has an adapter.
std::string base_layer_key(models::Family family, const std::string& layer);

// The text of adapter_config.json.
std::string adapter_config(const nlohmann::json& record, models::Family family,
                           const std::vector<std::string>& parameters);

}  // namespace shardwright::internal::hf
