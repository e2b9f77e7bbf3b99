// Checks that prepared data was tokenized as the model expects.
#pragma once

#include <string>
#include <vector>

#include "core/graph/ir.h"

namespace shardwright::internal {
namespace hf {
struct Source;
}

// Throws a ValueError if prepared data among `paths` was made with another tokenizer than that of
// the graph's model, or than the rest.
void check_tokenizers(const Ir& graph, const std::vector<std::string>& paths);

// Throws a ValueError if the graph's model can be exported, and no export could have the chat
// templates of all the prepared data among `paths`.
void check_templates(const Ir& graph, const std::vector<std::string>& paths);

// Gives the model the tokenizer of the prepared data among `paths`, if that adds tokens to its own.
void add_tokens_of(const std::vector<std::string>& paths, hf::Source& source);

// `hf::describe_data` for the prepared data among `paths`.
std::string describe_prepared(const std::vector<std::string>& paths);

}  // namespace shardwright::internal
