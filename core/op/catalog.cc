#include "core/op/catalog.h"

#include <algorithm>
#include <sstream>

#include "core/op/op.h"

namespace shardwright::internal {
namespace {

void add(std::vector<Callable>& callables, const std::string& name, Overload overload) {
  auto found = std::find_if(callables.begin(), callables.end(),
                            [&](const Callable& callable) { return callable.name == name; });
  if (found == callables.end()) found = callables.insert(found, {name, {}});
  found->overloads.push_back(std::move(overload));
}

Catalog collect() {
  Catalog all;
  for (const Op& op : builtin_ops()) {
    if (op.doc_text.empty()) continue;
    add(all.classes, op.name, {&op, parse_parameters(op.settings_text)});
    for (const auto& [names, signature] : op.function_texts) {
      const std::vector<Parameter> parameters =
          signature.empty() ? inputs_and_settings(op, Kind::kTensor) : parse_parameters(signature);
      std::istringstream words(names);
      for (std::string name; words >> name;) {
        if (name[0] == '.' || name[0] == '~') {
          add(all.methods, name.substr(1), {&op, parameters, name[0] == '~'});
        } else {
          add(all.functions, name, {&op, parameters});
        }
      }
    }
  }
  return all;
}

}  // namespace

const Catalog& catalog() {
  static const Catalog kCatalog = collect();
  return kCatalog;
}

}  // namespace shardwright::internal
