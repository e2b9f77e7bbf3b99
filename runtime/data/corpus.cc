#include "runtime/data/corpus.h"

#include <algorithm>
#include <utility>

#include "runtime/data/targets.h"

namespace shardwright::internal {

void Corpus::add(TokenFile file) {
  starts.push_back(tokens() + file.size());
  has_prepared = has_prepared || file.documents;
  files.push_back(std::move(file));
}

int64_t Corpus::file_at(int64_t position) const {
  return std::ranges::upper_bound(starts, position) - starts.begin() - 1;
}

const TokenFile& CorpusCursor::move_to(int64_t position) {
  if (position < corpus_.starts[file_] || position >= corpus_.starts[file_ + 1]) {
    file_ = corpus_.file_at(position);
    tokens_.reset();
    documents_.reset();
    trained_.reset();
  }
  return corpus_.files[file_];
}

void CorpusCursor::read(int64_t position, std::span<int32_t> tokens) {
  while (!tokens.empty()) {
    const TokenFile& file = move_to(position);
    if (!tokens_) tokens_.emplace(file.file);
    const int64_t count = std::min(std::ssize(tokens), corpus_.starts[file_ + 1] - position);
    file.read(*tokens_, position - corpus_.starts[file_], tokens.first(count));
    tokens = tokens.subspan(count);
    position += count;
  }
}

Range CorpusCursor::document_at(int64_t position) {
  if (!corpus_.has_prepared) return {0, corpus_.tokens()};
  const TokenFile& file = move_to(position);
  const int64_t start = corpus_.starts[file_];
  if (!file.documents) return {start, start + file.size()};
  if (!documents_) documents_.emplace(*file.documents, file.size());
  const Range own = documents_->document_at(position - start);
  return {start + own.begin, start + own.end};
}

std::string CorpusCursor::trained(Range tokens) {
  const TokenFile& file = move_to(tokens.begin);
  if (!file.trained) return {};
  if (!trained_) trained_.emplace(file.trained->file);
  return trained_->read(file.trained->offset + tokens.begin - corpus_.starts[file_], tokens.size());
}

CorpusCursor::Samples CorpusCursor::samples_from(int64_t begin, const Packing& packing) {
  const int64_t seq = packing.seq;
  const int64_t most = begin + seq + 1;
  const auto sample_until = [&](int64_t end) -> Samples {
    const bool is_kept = !skips_samples_without_target(corpus_) || has_target(*this, {begin, end});
    return {is_kept ? 1 : 0, end - begin, end};
  };
  if (move_to(begin).trained) {
    const Range conversation = document_at(begin);
    if (conversation.end > most) {
      // A beginning that holds none of the answers has nothing to train on.
      const bool is_kept = packing.truncates && has_target(*this, {begin, most});
      return {is_kept ? 1 : 0, seq + 1, conversation.end, /*is_too_long=*/true};
    }
    if (!packing.shares_samples) return sample_until(conversation.end);
  }
  const int64_t end = packing.shares_samples ? corpus_.tokens() : corpus_.starts[file_ + 1];
  if (most >= end) return sample_until(end);
  const Range document = document_at(most);
  if (document.begin > begin) return sample_until(document.begin);
  const int64_t count = (document.end - 2 - begin) / seq;
  return {count, seq + 1, begin + count * seq};
}

void mark_samples(Corpus& corpus, const Packing& packing, const DataPoll& poll) {
  constexpr size_t kMostMarks = 1 << 16;
  constexpr int64_t kPollEvery = 1 << 10;
  CorpusCursor cursor(corpus);
  std::vector<SampleMark>& marks = corpus.marks;
  TooLong& too_long = corpus.too_long;
  SampleMark next;
  for (int64_t turn = 0, spacing = 1; next.position < corpus.tokens(); ++turn) {
    if (poll && turn % kPollEvery == 0) poll();
    if (turn % spacing == 0 && marks.size() == kMostMarks) {
      for (size_t i = 0; i < kMostMarks / 2; ++i) marks[i] = marks[2 * i];
      marks.resize(kMostMarks / 2);
      spacing *= 2;
    }
    if (turn % spacing == 0) marks.push_back(next);
    const CorpusCursor::Samples samples = cursor.samples_from(next.position, packing);
    if (samples.is_too_long) {
      ++(samples.count > 0 ? too_long.truncated : too_long.dropped);
      too_long.most_tokens = std::max(too_long.most_tokens, samples.next - next.position);
    }
    next = {next.sample + samples.count, samples.next};
  }
  marks.push_back(next);
}

}  // namespace shardwright::internal
