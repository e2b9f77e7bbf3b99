// Whether prepared data means to a model what it meant to `prepare`.
#pragma once

#include <string>
#include <vector>

#include "core/ir.h"

namespace shardwright::internal {

// Throws a ValueError if prepared data among `paths` was made with another tokenizer than the one
// in the folder of the graph's model, or than the rest.
void check_tokenizers(const Ir& graph, const std::vector<std::string>& paths);

}  // namespace shardwright::internal
