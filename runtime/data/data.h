// Training data: token files as one corpus, and the batch of each step.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/corpus.h"
#include "runtime/data/prepared.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

struct DataOptions {
  std::vector<std::string> paths;  // Files in the formats that docs/formats.md lists.
  int64_t vocab = 0;
  int64_t seq = 0;
  int64_t batch = 0;  // The global batch: the sequences in a step, over all ranks.
  uint64_t seed = 0;
  std::shared_ptr<const Corpus> corpus;  // What was found in `paths`, once they have been opened.
  std::string too_long = {};             // See `data::Tokens` for this and for `dtype`.
  std::string dtype = {};
  bool is_packed = true;  // Whether the model keeps the documents of a sample apart.

  Packing packing() const { return {seq, too_long == "truncate", is_packed}; }
};

// Reads the files' headers. It throws a ValueError if a file is missing, empty or malformed, if the
// corpus gives no sample, or if most conversations are too long and `too_long` is not set.
Corpus open_corpus(const DataOptions& options, const DataPoll& poll = {});

// Tells the user what becomes of the conversations that are too long, or returns "" if none is.
std::string describe_too_long(const DataOptions& options);

constexpr int32_t kIgnoredTarget = -100;

// The prepared folders among `paths`.
std::vector<Prepared> prepared_among(const std::vector<std::string>& paths);
// Whether the paths hold several documents, which a model should then keep apart.
bool has_documents(const std::vector<std::string>& paths);

// The corpus is the files' tokens end to end. Each epoch splits it into samples of `seq` + 1 tokens
// that overlap by one, and takes them in an order that depends only on the seed and the epoch. With
// conversations among the files, a sample ends early rather than split a document that could be
// whole, and a conversation is never divided.
class TokenData {
 public:
  // Calls `open_corpus`, unless the options have a corpus.
  explicit TokenData(DataOptions options);

  int64_t tokens() const { return corpus().tokens(); }
  int64_t samples_per_epoch() const {
    return corpus().marks.empty() ? (tokens() - 1) / options_.seq : corpus().marks.back().sample;
  }

  // Reads every token, document and index. A token outside the vocabulary is a ValueError that
  // names its file and position. Returns a hash of the tokens, whichever files hold them.
  // `poll` is called often meanwhile.
  uint64_t validate(const std::function<void()>& poll = {}) const;

  // Returns a reader of "tokens", "targets" and "positions", each int32 [batch, seq], for step
  // `step`, counted from 1. This object must outlive the reader.
  Reader reader(int64_t step) const;
  // Returns a reader of the unshuffled samples from `first` to `end`, for validation. Any further
  // rows of the batch are padding, and have no target.
  Reader reader_in_order(int64_t first, int64_t end) const;

  // Names the files and positions of a step's first samples, for an error message.
  std::string describe_samples(int64_t step) const;

 private:
  const Corpus& corpus() const { return *options_.corpus; }
  Range sample_in_order(CorpusCursor& cursor, int64_t sample) const;
  Range shuffled(CorpusCursor& cursor, int64_t sample) const;
  Reader reader_of(std::function<Range(CorpusCursor&, int64_t row)> sample_of) const;

  DataOptions options_;
};

}  // namespace shardwright::internal
