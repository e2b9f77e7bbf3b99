// Token files end to end, and the documents in them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/data_file.h"

namespace shardwright::internal {

// A sample, counted in the corpus's order, and the position of its first token.
struct SampleMark {
  int64_t sample = 0;
  int64_t position = 0;
};

// How documents fill samples, where there are conversations among them.
struct Packing {
  int64_t seq = 0;
  // Whether a conversation that is too long keeps its beginning, instead of being dropped.
  bool truncates = false;
  bool shares_samples = true;  // Otherwise a conversation has a sample to itself.
};

// The conversations that exceed a sample.
struct TooLong {
  int64_t dropped = 0;
  int64_t truncated = 0;
  int64_t most_tokens = 0;
};

// What the launcher learns of the files. It sends this to the workers, so that they open a file
// only to read a sample from it.
struct Corpus {
  void add(TokenFile file);

  int64_t tokens() const { return starts.back(); }
  int64_t file_at(int64_t position) const;

  std::vector<TokenFile> files;
  std::vector<int64_t> starts = {0};  // The position of each file, and then the corpus's end.
  bool has_prepared = false;
  // If samples end between documents, this is a sparse index of them: evenly spaced samples, and
  // then the end of the last one.
  std::vector<SampleMark> marks;
  TooLong too_long;  // It is not sent to the workers.
};

// Every file that the corpus depends on, in order. They are const if the corpus is.
template <typename AnyCorpus>
auto files_in(AnyCorpus& corpus) {
  std::vector<decltype(&corpus.files[0].file)> all;
  for (auto& each : corpus.files) {
    all.push_back(&each.file);
    if (each.encoding.index) all.push_back(&*each.encoding.index);
    if (each.documents) all.push_back(&each.documents->file);
    if (each.trained) all.push_back(&each.trained->file);
  }
  return all;
}

// Reads a corpus for one thread, and keeps open only the file that it used last.
class CorpusCursor {
 public:
  // `corpus` outlives this object.
  explicit CorpusCursor(const Corpus& corpus) : corpus_(corpus) {}

  void read(int64_t position, std::span<int32_t> tokens);
  // Returns the document that holds a position. With no prepared data, the whole corpus is one
  // document. In a corpus that has prepared data, each other file is one document.
  Range document_at(int64_t position);
  // Returns the loss mask of a range within one file: a byte for each token, which is 0 if the
  // token is no target. The string is empty if all are targets.
  std::string trained(Range tokens);

  // The next `count` packed samples, from a position where a sample begins. Packed samples have at
  // most `seq` + 1 tokens, and end between documents. Each has `length` tokens. More than one come
  // at once only inside a long text, where they are `seq` apart. A conversation that is dropped
  // gives none.
  struct Samples {
    int64_t count = 0;
    int64_t length = 0;
    int64_t next = 0;          // Where the sample after them begins.
    bool is_too_long = false;  // Whether they come from a conversation that exceeds a sample.
  };
  Samples samples_from(int64_t begin, const Packing& packing);

 private:
  const TokenFile& move_to(int64_t position);

  const Corpus& corpus_;
  int64_t file_ = 0;
  std::optional<OpenFile> tokens_;
  std::optional<DocumentIndex> documents_;
  std::optional<OpenFile> trained_;
};

// Sets `marks` and `too_long`. Where each sample ends depends on all before it, so this reads where
// every document starts, though no token.
void mark_samples(Corpus& corpus, const Packing& packing, const DataPoll& poll);

}  // namespace shardwright::internal
