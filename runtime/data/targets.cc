#include "runtime/data/targets.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardwright::internal {
namespace {

int64_t count_samples_without_target(const Corpus& corpus, const Packing& packing) {
  if (corpus.marks.empty() || !skips_samples_without_target(corpus)) return 0;
  CorpusCursor cursor(corpus);
  int64_t count = 0;
  for (int64_t position = 0; position < corpus.tokens();) {
    const CorpusCursor::Samples samples = cursor.samples_from(position, packing);
    if (samples.count == 0 && !samples.is_too_long) ++count;
    position = samples.next;
  }
  return count;
}

}  // namespace

bool has_target(CorpusCursor& cursor, Range sample) {
  for (int64_t position = sample.begin; position < sample.end;) {
    const int64_t end = std::min(cursor.document_at(position).end, sample.end);
    if (position + 1 < end) {
      const std::string mask = cursor.trained({position + 1, end});
      if (mask.empty() || mask.find_first_not_of('\0') != std::string::npos) return true;
    }
    position = end;
  }
  return false;
}

std::string describe_omissions(const DataOptions& options) {
  const Corpus& corpus = *options.corpus;
  std::string text = describe_too_long(options);
  if (const int64_t count = count_samples_without_target(corpus, options.packing()); count > 0) {
    text += fmt::format("{}{} of the {} samples in \"{}\"{} have no target, and are left out",
                        text.empty() ? "" : ". ", count, count + corpus.marks.back().sample,
                        options.paths[0], corpus.files.size() > 1 ? " and the other files" : "");
  }
  return text;
}

}  // namespace shardwright::internal
