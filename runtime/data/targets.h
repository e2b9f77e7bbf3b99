// Samples with no target. `prepare` writes none, but other tools and earlier releases could.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/data/corpus.h"
#include "runtime/data/data.h"

namespace shardwright::internal {

// Whether any token of `sample` is trained on. The first token of a sample or a document never is.
bool has_target(CorpusCursor& cursor, Range sample);

// Whether samples with no target are left out of a corpus that has conversations. Finding them
// reads the whole mask, so in a large corpus they stay, and a step that has only such is refused.
// The limit decides the order of samples, and so must not change between releases.
inline bool skips_samples_without_target(const Corpus& corpus) {
  constexpr int64_t kMostTokens = 50'000'000;
  return corpus.tokens() <= kMostTokens;
}

// Tells the user what is left out as too long or for lack of a target, or returns "".
std::string describe_omissions(const DataOptions& options);

}  // namespace shardwright::internal
