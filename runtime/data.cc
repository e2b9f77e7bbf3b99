#include "runtime/data.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "core/boxes.h"
#include "core/error.h"
#include "core/random.h"
#include "runtime/sample_order.h"

namespace shardwright::internal {

std::vector<Prepared> prepared_among(const std::vector<std::string>& paths) {
  std::vector<Prepared> found;
  for (const std::filesystem::path& path : token_files(paths)) {
    if (prepared_tokens(path)) found.emplace_back(path.parent_path());
  }
  return found;
}

bool has_documents(const std::vector<std::string>& paths) {
  const std::vector<Prepared> found = prepared_among(paths);
  return !found.empty() && (found[0].documents() > 1 || token_files(paths).size() > 1);
}

TokenData::TokenData(DataOptions options) : options_(std::move(options)) {
  if (options_.paths.empty()) throw ValueError("no data file was given");
  if (std::min({options_.vocab, options_.seq, options_.batch}) < 1 || options_.vocab > INT32_MAX) {
    throw ValueError(
        fmt::format("there is no data of {} sequences of {} tokens from a vocabulary of {}",
                    options_.batch, options_.seq, options_.vocab));
  }
  for (const std::filesystem::path& path : token_files(options_.paths)) {
    prepared_.emplace_back();
    if (prepared_tokens(path)) prepared_.back().emplace(path.parent_path());
    starts_.push_back(tokens() + files_.emplace_back(path, options_.vocab).size());
  }
  if (std::ranges::none_of(prepared_, &std::optional<Prepared>::has_value)) prepared_.clear();
  if (tokens() <= options_.seq) {
    throw ValueError(fmt::format(
        "the data in \"{}\"{} is too short: it has {} tokens, and a sequence of {} needs {}",
        options_.paths[0], files_.size() > 1 ? " and the other files" : "", tokens(), options_.seq,
        options_.seq + uint64_t{1}));
  }
  if (std::ranges::any_of(prepared_, [](const auto& each) { return each && each->is_chat(); }))
    cut_between_documents();
}

void TokenData::cut_between_documents() {
  for (int64_t begin = 0; begin < tokens();) {
    const int64_t most = std::min(begin + options_.seq + 1, tokens());
    const int64_t end = most == tokens() ? most : document_at(most).begin;
    cuts_.push_back({begin, end > begin ? end : most});
    begin = end > begin ? end : most - 1;
  }
}

uint64_t TokenData::validate(const std::function<void()>& poll) const {
  constexpr int64_t kStretch = 1 << 18;
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(),
                                                                      XXH3_freeState);
  XXH3_64bits_reset(hash.get());
  std::vector<int32_t> stretch;
  for (const TokenFile& file : files_) {
    for (int64_t position = 0; position < file.size(); position += kStretch) {
      if (poll) poll();
      stretch.resize(std::min(kStretch, file.size() - position));
      file.read(position, stretch);
      XXH3_64bits_update(hash.get(), stretch.data(), std::span(stretch).size_bytes());
    }
  }
  for (const std::optional<Prepared>& each : prepared_) {
    const uint64_t rest = each ? each->validate() : 0;
    XXH3_64bits_update(hash.get(), &rest, sizeof rest);
  }
  return XXH3_64bits_digest(hash.get());
}

Reader TokenData::reader(int64_t step) const {
  if (step < 1) throw ValueError(fmt::format("there is no step {}: they count from 1", step));
  return reader_of(
      [this, step](int64_t row) { return shuffled((step - 1) * options_.batch + row); });
}

Reader TokenData::reader_in_order(int64_t first, int64_t end) const {
  return reader_of([=, this](int64_t row) {
    return first + row < end ? sample_in_order(first + row) : Range();
  });
}

Reader TokenData::reader_of(std::function<Range(int64_t row)> sample_of) const {
  return [this, sample_of = std::move(sample_of)](const std::string& name, const Box& box) {
    if ((name != "tokens" && name != "targets" && name != "positions") ||
        !lies_within(box, {options_.batch, options_.seq})) {
      throw ValueError(fmt::format(
          "token files give \"tokens\", \"targets\" and \"positions\" of shape [{}, {}], "
          "and no such part of \"{}\"",
          options_.batch, options_.seq, name));
    }
    Array array(DType::kInt32, shape_of(box));
    const std::span all(reinterpret_cast<int32_t*>(array.bytes().data()), array.size());
    const int64_t column = box[1].begin;
    for (int64_t i = 0; i < box[0].size(); ++i) {
      const Range sample = sample_of(box[0].begin + i);
      const std::span row = all.subspan(i * box[1].size(), box[1].size());
      const std::span used =
          row.first(std::clamp<int64_t>(sample.size() - column, 0, box[1].size()));
      if (name == "targets") {
        fill_targets(sample, column, row);
      } else if (name == "positions") {
        fill_positions(sample, column, used);
      } else {
        read(sample.begin + column, used);
      }
    }
    for (const std::optional<Prepared>& each : prepared_) {
      if (each) each->release();
    }
    return array;
  };
}

// Nothing predicts the first token of a document.
void TokenData::fill_targets(Range sample, int64_t column, std::span<int32_t> row) const {
  const int64_t first = sample.begin + column + 1;
  std::ranges::fill(row, kIgnoredTarget);
  row = row.first(std::clamp<int64_t>(sample.end - first, 0, std::ssize(row)));
  read(first, row);
  Document document;
  for (int64_t i = 0; i < std::ssize(row); ++i) {
    if (first + i >= document.end) document = document_at(first + i);
    const int64_t place = first + i - document.begin;
    if (place == 0 || (!document.trained.empty() && document.trained[place] == 0))
      row[i] = kIgnoredTarget;
  }
}

void TokenData::fill_positions(Range sample, int64_t column, std::span<int32_t> row) const {
  Document document;
  int64_t position = sample.begin + column;
  for (int32_t& place : row) {
    if (position >= document.end) document = document_at(position);
    place = static_cast<int32_t>(position++ - std::max(document.begin, sample.begin));
  }
}

int64_t TokenData::file_at(int64_t position) const {
  return std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
}

// With no prepared data, the corpus is one document. Beside some, any other file is one.
Document TokenData::document_at(int64_t position) const {
  if (prepared_.empty()) return {0, tokens()};
  const int64_t file = file_at(position);
  const std::optional<Prepared>& prepared = prepared_[file];
  if (!prepared) return {starts_[file], starts_[file + 1]};
  const Document own = prepared->document_at(position - starts_[file]);
  return {starts_[file] + own.begin, starts_[file] + own.end, own.trained};
}

Range TokenData::sample_in_order(int64_t sample) const {
  return cuts_.empty() ? Range{sample * options_.seq, (sample + 1) * options_.seq + 1}
                       : cuts_[sample];
}

Range TokenData::shuffled(int64_t sample) const {
  const int64_t count = samples_per_epoch();
  const Range plain = sample_in_order(shuffled_sample(sample, count, options_.seed));
  if (!cuts_.empty()) return plain;
  const int64_t epoch = sample / count;
  // The tokens that fill no sample fall at other places in each epoch, so none is left out for
  // good.
  const int64_t spare = (tokens() - 1) % options_.seq;
  const auto shift = static_cast<int64_t>(
      random_bits(random_key(options_.seed, "$data.shift"), epoch, 0) % (spare + 1));
  return {plain.begin + shift, plain.end + shift};
}

void TokenData::read(int64_t position, std::span<int32_t> tokens) const {
  while (!tokens.empty()) {
    const int64_t file = file_at(position);
    const int64_t count = std::min(std::ssize(tokens), starts_[file + 1] - position);
    files_[file].read(position - starts_[file], tokens.first(count));
    tokens = tokens.subspan(count);
    position += count;
  }
}

}  // namespace shardwright::internal
