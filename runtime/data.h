// Training data: token files as one corpus, and the batch of each step.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/data_file.h"
#include "runtime/executor.h"
#include "runtime/prepared.h"

namespace shardwright::internal {

struct DataOptions {
  std::vector<std::string> paths;  // In the formats that docs/formats.md lists.
  int64_t vocab = 0;
  int64_t seq = 0;
  int64_t batch = 0;  // Sequences in a step, over all ranks.
  uint64_t seed = 0;
};

constexpr int32_t kIgnoredTarget = -100;

// The prepared folders among `paths`.
std::vector<Prepared> prepared_among(const std::vector<std::string>& paths);
// Whether they hold several documents, which a model should then keep apart.
bool has_documents(const std::vector<std::string>& paths);

// The corpus is the files' tokens end to end. Each epoch cuts it into samples of `seq` + 1 tokens
// that overlap by one, and takes them in an order that depends only on the seed and the epoch. With
// conversations among the files, a sample ends early rather than cut a document that could be
// whole.
class TokenData {
 public:
  // Maps the files. One that is missing, empty or malformed is a ValueError, and so is a corpus of
  // fewer than `seq` + 1 tokens.
  explicit TokenData(DataOptions options);

  int64_t tokens() const { return starts_.back(); }
  int64_t samples_per_epoch() const {
    return cuts_.empty() ? (tokens() - 1) / options_.seq : std::ssize(cuts_);
  }

  // Reads every token, so call it once for a job. One outside the vocabulary is a ValueError that
  // names its file and position. Returns a hash of the tokens, whichever files hold them.
  // `poll` is called often meanwhile.
  uint64_t validate(const std::function<void()>& poll = {}) const;

  // Boxes of "tokens", "targets" and "positions", int32 [batch, seq], in step `step`, counted from
  // 1. This object outlives the reader.
  Reader reader(int64_t step) const;
  // The same for the samples from `first` to `end` in the corpus's order. Further rows have no
  // target.
  Reader reader_in_order(int64_t first, int64_t end) const;

  // The corpus from `position` on.
  void read(int64_t position, std::span<int32_t> tokens) const;

 private:
  Range sample_in_order(int64_t sample) const;
  Range shuffled(int64_t sample) const;
  Reader reader_of(std::function<Range(int64_t row)> sample_of) const;
  void fill_targets(Range sample, int64_t column, std::span<int32_t> row) const;
  void fill_positions(Range sample, int64_t column, std::span<int32_t> row) const;
  int64_t file_at(int64_t position) const;
  Document document_at(int64_t position) const;
  void cut_between_documents();

  DataOptions options_;
  std::vector<TokenFile> files_;
  std::vector<std::optional<Prepared>> prepared_;  // For each file. Empty if none is.
  std::vector<int64_t> starts_ = {0};  // Of each file in the corpus, and then of its end.
  std::vector<Range> cuts_;            // The samples, if they end between documents.
};

}  // namespace shardwright::internal
