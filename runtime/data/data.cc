#include "runtime/data/data.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "core/base/boxes.h"
#include "core/base/error.h"
#include "core/base/random.h"
#include "core/io/running_hash.h"
#include "runtime/data/for_each_file.h"
#include "runtime/data/sample_order.h"
#include "runtime/data/targets.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kStretch = 1 << 18;

// Nothing predicts the first token of a document.
void fill_targets(CorpusCursor& cursor, Range sample, int64_t column, std::span<int32_t> row) {
  const int64_t first = sample.begin + column + 1;
  std::ranges::fill(row, kIgnoredTarget);
  row = row.first(std::clamp<int64_t>(sample.end - first, 0, std::ssize(row)));
  cursor.read(first, row);
  const int64_t end = first + std::ssize(row);
  for (int64_t position = first; position < end;) {
    const Range document = cursor.document_at(position);
    if (position == document.begin) row[position - first] = kIgnoredTarget;
    const Range part{position, std::min(document.end, end)};
    const std::string trained = cursor.trained(part);
    for (int64_t i = 0; i < std::ssize(trained); ++i) {
      if (trained[i] == 0) row[position - first + i] = kIgnoredTarget;
    }
    position = part.end;
  }
}

bool holds_target(const Array& targets) {
  const std::span all(reinterpret_cast<const int32_t*>(targets.bytes().data()), targets.size());
  return std::ranges::any_of(all, [](int32_t target) { return target != kIgnoredTarget; });
}

void fill_positions(CorpusCursor& cursor, Range sample, int64_t column, std::span<int32_t> row) {
  Range document;
  int64_t position = sample.begin + column;
  for (int32_t& place : row) {
    if (position >= document.end) document = cursor.document_at(position);
    place = static_cast<int32_t>(position++ - std::max(document.begin, sample.begin));
  }
}

// Checks a prepared folder's documents, and returns a hash of them and of its mask.
uint64_t validate_documents(const TokenFile& file, const DataPoll& poll) {
  if (!file.documents) return 0;
  const uint64_t starts = DocumentIndex(*file.documents, file.size()).validate(poll);
  if (!file.trained) return starts;
  RunningHash hash(starts);
  const OpenFile mask(file.trained->file);
  for (int64_t offset = file.trained->offset; offset < mask.size(); offset += kStretch) {
    if (poll) poll();
    hash.add(mask.read(offset, kStretch));
  }
  return hash.value();
}

int64_t count_conversations(const Corpus& corpus) {
  int64_t count = 0;
  for (const TokenFile& file : corpus.files) count += file.trained ? file.documents->count : 0;
  return count;
}

std::string count_too_long(const Corpus& corpus, const DataOptions& options) {
  const TooLong& too_long = corpus.too_long;
  return fmt::format(
      "{} of the {} conversations in \"{}\"{} are too long for a sequence of {} (the longest needs "
      "{})",
      too_long.dropped + too_long.truncated, count_conversations(corpus), options.paths[0],
      corpus.files.size() > 1 ? " and the other files" : "", options.seq, too_long.most_tokens - 1);
}

void pack_conversations(Corpus& corpus, const DataOptions& options, const DataPoll& poll) {
  mark_samples(corpus, options.packing(), poll);
  const bool is_empty = corpus.marks.back().sample == 0;
  if (is_empty && corpus.too_long.dropped < count_conversations(corpus)) {
    throw ValueError(fmt::format(
        "no conversation in \"{}\"{} that fits a sequence of {} has a target to train on. {}",
        options.paths[0], corpus.files.size() > 1 ? " and the other files" : "", options.seq,
        corpus.too_long.dropped > 0 ? "Give a larger --seq, or prepare the data again"
                                    : "Prepare the data again"));
  }
  if (is_empty && !options.too_long.empty()) {
    throw ValueError(fmt::format(
        "{}, {}. Give a larger --seq", count_too_long(corpus, options),
        options.packing().truncates ? "and none has an answer that early" : "so none is left"));
  }
  if (options.too_long.empty() && 2 * corpus.too_long.dropped > count_conversations(corpus)) {
    throw ValueError(
        count_too_long(corpus, options) +
        ". Give a larger --seq; or --too-long drop, to train on the others; or --too-long "
        "truncate, to train on their beginnings too. In Python, that is sw.data.tokens(too_long=)");
  }
}

}  // namespace

std::string describe_too_long(const DataOptions& options) {
  const TooLong& too_long = options.corpus->too_long;
  if (too_long.dropped + too_long.truncated == 0) return "";
  const std::string count = count_too_long(*options.corpus, options);
  if (!options.packing().truncates) return count + ", and are left out";
  return fmt::format("{}: {} are truncated, and {} with no answer that early are left out", count,
                     too_long.truncated, too_long.dropped);
}

std::vector<Prepared> prepared_among(const std::vector<std::string>& paths) {
  const std::vector<std::filesystem::path> files = token_files(paths);
  std::vector<std::optional<Prepared>> all(files.size());
  for_each_file(files.size(), {}, [&](size_t i, const DataPoll& /*poll*/) {
    if (prepared_tokens(files[i])) all[i].emplace(files[i].parent_path());
  });
  std::vector<Prepared> found;
  for (std::optional<Prepared>& each : all) {
    if (each) found.push_back(std::move(*each));
  }
  return found;
}

bool has_documents(const std::vector<std::string>& paths) {
  const std::vector<std::filesystem::path> files = token_files(paths);
  const auto first = std::ranges::find_if(
      files, [](const std::filesystem::path& file) { return prepared_tokens(file).has_value(); });
  return first != files.end() &&
         (Prepared(first->parent_path()).documents() > 1 || files.size() > 1);
}

Corpus open_corpus(const DataOptions& options, const DataPoll& poll) {
  if (options.paths.empty()) throw ValueError("no data file was given");
  if (std::min({options.vocab, options.seq, options.batch}) < 1 || options.vocab > INT32_MAX) {
    throw ValueError(
        fmt::format("there is no data of {} sequences of {} tokens from a vocabulary of {}",
                    options.batch, options.seq, options.vocab));
  }
  if (!options.too_long.empty() && options.too_long != "drop" && options.too_long != "truncate") {
    throw ValueError(
        fmt::format("too_long is \"drop\" or \"truncate\", not \"{}\"", options.too_long));
  }
  const std::optional<DType> dtype = token_dtype_named(options.dtype);
  const std::vector<std::filesystem::path> paths = token_files(options.paths);
  std::vector<TokenFile> files(paths.size());
  for_each_file(paths.size(), poll, [&](size_t i, const DataPoll& own_poll) {
    files[i] = TokenFile(paths[i], options.vocab, own_poll, dtype);
  });
  Corpus corpus;
  corpus.files.reserve(files.size());
  for (TokenFile& file : files) corpus.add(std::move(file));
  if (count_conversations(corpus) > 0) {
    pack_conversations(corpus, options, poll);
  } else if (corpus.tokens() <= options.seq) {
    throw ValueError(fmt::format(
        "the data in \"{}\"{} is too short: it has {} tokens, and a sequence of {} needs {}",
        options.paths[0], corpus.files.size() > 1 ? " and the other files" : "", corpus.tokens(),
        options.seq, options.seq + uint64_t{1}));
  }
  return corpus;
}

TokenData::TokenData(DataOptions options) : options_(std::move(options)) {
  if (!options_.corpus) options_.corpus = std::make_shared<const Corpus>(open_corpus(options_));
}

uint64_t TokenData::validate(const std::function<void()>& poll) const {
  RunningHash hash;
  std::vector<int32_t> stretch;
  for (const TokenFile& file : corpus().files) {
    if (file.encoding.index) validate_index(*file.encoding.index, poll);
    const OpenFile opened(file.file);
    for (int64_t position = 0; position < file.size(); position += kStretch) {
      if (poll) poll();
      stretch.resize(std::min(kStretch, file.size() - position));
      file.read(opened, position, stretch);
      hash.add(as_text(std::as_bytes(std::span(stretch))));
    }
  }
  if (corpus().has_prepared) {
    for (const TokenFile& file : corpus().files) hash.add(validate_documents(file, poll));
  }
  return hash.value();
}

Reader TokenData::reader(int64_t step) const {
  if (step < 1) throw ValueError(fmt::format("there is no step {}: they count from 1", step));
  const auto sample_of = [this, step](CorpusCursor& cursor, int64_t row) {
    return shuffled(cursor, (step - 1) * options_.batch + row);
  };
  return [=, this, read = reader_of(sample_of)](const std::string& name, const Box& box) {
    Array part = read(name, box);
    if (name != "targets" || holds_target(part)) return part;
    // A part may well have no target, so only then does a rank look at the rest of the batch.
    CorpusCursor cursor(corpus());
    for (int64_t row = 0; row < options_.batch; ++row) {
      if (has_target(cursor, sample_of(cursor, row))) return part;
    }
    throw ValueError(fmt::format(
        "step {} has no target to train on, in {}. Prepare the data again, and go on with "
        "--init-from",
        step, describe_samples(step)));
  };
}

Reader TokenData::reader_in_order(int64_t first, int64_t end) const {
  return reader_of([=, this](CorpusCursor& cursor, int64_t row) {
    return first + row < end ? sample_in_order(cursor, first + row) : Range();
  });
}

Reader TokenData::reader_of(std::function<Range(CorpusCursor&, int64_t row)> sample_of) const {
  return [this, sample_of = std::move(sample_of)](const std::string& name, const Box& box) {
    if ((name != "tokens" && name != "targets" && name != "positions") ||
        !lies_within(box, {options_.batch, options_.seq})) {
      throw ValueError(fmt::format(
          "token files give \"tokens\", \"targets\" and \"positions\" of shape [{}, {}], "
          "and no such part of \"{}\"",
          options_.batch, options_.seq, name));
    }
    CorpusCursor cursor(corpus());
    Array array(DType::kInt32, shape_of(box));
    const std::span all(reinterpret_cast<int32_t*>(array.bytes().data()), array.size());
    const int64_t column = box[1].begin;
    for (int64_t i = 0; i < box[0].size(); ++i) {
      const Range sample = sample_of(cursor, box[0].begin + i);
      const std::span row = all.subspan(i * box[1].size(), box[1].size());
      const std::span used =
          row.first(std::clamp<int64_t>(sample.size() - column, 0, box[1].size()));
      if (name == "targets") {
        fill_targets(cursor, sample, column, row);
      } else if (name == "positions") {
        fill_positions(cursor, sample, column, used);
      } else {
        cursor.read(sample.begin + column, used);
      }
    }
    return array;
  };
}

Range TokenData::sample_in_order(CorpusCursor& cursor, int64_t sample) const {
  const std::vector<SampleMark>& marks = corpus().marks;
  const int64_t seq = options_.seq;
  if (marks.empty()) return {sample * seq, (sample + 1) * seq + 1};
  for (SampleMark at = *(std::ranges::upper_bound(marks, sample, {}, &SampleMark::sample) - 1);;) {
    const CorpusCursor::Samples samples = cursor.samples_from(at.position, options_.packing());
    if (sample < at.sample + samples.count) {
      const int64_t begin = at.position + (sample - at.sample) * seq;
      return {begin, begin + samples.length};
    }
    at = {at.sample + samples.count, samples.next};
  }
}

Range TokenData::shuffled(CorpusCursor& cursor, int64_t sample) const {
  const int64_t count = samples_per_epoch();
  const Range plain = sample_in_order(cursor, shuffled_sample(sample, count, options_.seed));
  if (!corpus().marks.empty()) return plain;
  const int64_t epoch = sample / count;
  // The tokens that fill no sample fall at other places in each epoch, so none is left out for
  // good.
  const int64_t spare = (tokens() - 1) % options_.seq;
  const auto shift = static_cast<int64_t>(
      random_bits(random_key(options_.seed, "$data.shift"), epoch, 0) % (spare + 1));
  return {plain.begin + shift, plain.end + shift};
}

std::string TokenData::describe_samples(int64_t step) const {
  constexpr int64_t kMostShown = 16;
  CorpusCursor cursor(corpus());
  std::map<int64_t, std::vector<std::string>> by_file;
  for (int64_t row = 0; row < std::min(options_.batch, kMostShown); ++row) {
    const Range sample = shuffled(cursor, (step - 1) * options_.batch + row);
    // A sample that spans files is shown by its parts in the first and the last.
    for (int64_t file :
         std::set{corpus().file_at(sample.begin), corpus().file_at(sample.end - 1)}) {
      const int64_t start = corpus().starts[file];
      by_file[file].push_back(
          fmt::format("{}-{}", std::max(sample.begin, start) - start,
                      std::min(sample.end, corpus().starts[file + 1]) - start - 1));
    }
  }
  std::vector<std::string> parts;
  for (const auto& [file, ranges] : by_file) {
    parts.push_back(fmt::format("tokens {} of \"{}\"", fmt::join(ranges, ", "),
                                corpus().files[file].file.path));
  }
  if (options_.batch > kMostShown)
    parts.push_back(fmt::format("and {} more samples", options_.batch - kMostShown));
  return fmt::to_string(fmt::join(parts, "; "));
}

}  // namespace shardwright::internal
