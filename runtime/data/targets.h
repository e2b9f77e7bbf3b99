// Samples with no target. `prepare` writes none, but other tools and earlier releases could.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/data/corpus.h"
#include "runtime/data/data.h"

namespace shardwright::internal {

// Whether any token of `sample` is trained on. Neither its first is, nor the first of a document.
bool has_target(CorpusCursor& cursor, Range sample);

// Whether samples with no target are left out of a corpus that has conversations. Finding them
// reads the whole mask, so in a large corpus they stay, and a step that has only such is refused.
// The limit decides the order of samples, and so must not change between releases.
inline bool skips_samples_without_target(const Corpus& corpus) {
  constexpr int64_t kMostTokens = 50'000'000;
  return corpus.tokens() <= kMostTokens;
}

// All that is left out of an opened corpus, as too long or for lack of a target. Empty if none is.
std::string describe_omissions(const DataOptions& options);

}  // namespace shardwright::internal
