#include "runtime/data/data_source.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <algorithm>
#include <memory>

#include "core/base/promotion.h"
#include "parallel/planned.h"
#include "runtime/data/targets.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using Poll = std::function<void()>;

fs::path absolute_file(const fs::path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos)
    throw ValueError("the name of a data file must not be empty, or hold a zero byte");
  return fs::absolute(path);
}

CheckedData check(const Planned& planned, const data::Tokens& tokens, const Poll& poll) {
  const Ir& graph = *planned.graph;
  DataOptions options{.vocab = kAnyVocab,
                      .seed = tokens.seed,
                      .too_long = tokens.too_long,
                      .dtype = tokens.dtype,
                      .is_packed = planned.inputs.contains("positions")};
  for (const fs::path& path : tokens.paths) options.paths.push_back(absolute_file(path));
  if (planned.inputs.empty()) throw ValueError("the plan has no input for token files to feed");
  for (const auto& [name, type] : planned.inputs) {
    const std::string what = describe_source(graph, name);
    if (name != "tokens" && name != "targets" && name != "positions") {
      throw ValueError(what +
                       ": token files feed only the inputs \"tokens\" and \"targets\", and "
                       "\"positions\" if it is packed. Name it so, "
                       "or give a .npy file for each input.");
    }
    if (type.shape.size() != 2 || !is_integer(type.dtype) || batch_dim_of(graph, name) > 0) {
      throw ValueError(fmt::format(
          "{}: it is {}, but token files feed integers of shape [batch, seq], the batch first",
          what, describe(type)));
    }
    if (options.batch > 0 && type.shape != Shape{options.batch, options.seq}) {
      throw ValueError(fmt::format(
          "{}: it has shape {}, but token files need it to have that of \"targets\", {}", what,
          to_string(type.shape), to_string(Shape{options.batch, options.seq})));
    }
    options.batch = type.shape[0];
    options.seq = type.shape[1];
    if (name != "positions" && highest_of(type.dtype) < static_cast<uint64_t>(options.vocab))
      options.vocab = static_cast<int64_t>(highest_of(type.dtype)) + 1;
  }
  for (const IdRange& range : planned.id_ranges) {
    if (range.input != "positions") options.vocab = std::min(options.vocab, range.count);
  }
  if (planned.inputs.contains("positions")) {
    const Array last = Array::of<int64_t>({}, {options.seq - 1});
    check_elements(graph, "positions", last, "a sequence's positions");
    check_ids(planned, "positions", last, "a sequence's positions");
  }
  return check_tokens(std::move(options), poll);
}

// Calls `take` with the file's rows, a chunk at a time, and the number of their first element.
void for_each_chunk_of_rows(const NpyFile& file,
                            const std::function<void(const Array&, int64_t)>& take) {
  constexpr int64_t kStretch = 1 << 18;
  const Shape& shape = file.type().shape;
  const int64_t rows = shape.empty() ? 1 : shape[0];
  const int64_t row_size = element_count(shape) / rows;
  const int64_t stretch = std::max<int64_t>(kStretch / std::max<int64_t>(row_size, 1), 1);
  Box box = whole_box(shape);
  for (int64_t row = 0; row < rows; row += stretch) {
    if (!box.empty()) box[0] = {row, std::min(rows, row + stretch)};
    take(file.read(box), row * row_size);
  }
}

// Computes the hashes for `hash_values`, and shows each chunk of integers to `check`, if it is set.
std::pair<uint64_t, uint64_t> hash_arrays(
    const ArrayOptions& options, const Poll& poll,
    const std::function<void(const ArrayInput&, const Array&, int64_t first)>& check = {}) {
  uint64_t hash = 0;
  uint64_t float_hash = 0;
  for (const ArrayInput& input : options.inputs) {
    const InputFile opened(input);
    const std::string type_text = describe(opened.file().type());
    hash = XXH3_64bits_withSeed(type_text.data(), type_text.size(), hash);
    const bool has_floats = is_float(opened.file().type().dtype);
    uint64_t& own = has_floats ? float_hash : hash;
    for_each_chunk_of_rows(opened.file(), [&](const Array& part, int64_t first) {
      if (poll) poll();
      if (check && !has_floats) check(input, part, first);
      own = XXH3_64bits_withSeed(part.bytes().data(), part.bytes().size(), own);
    });
  }
  return {hash, float_hash};
}

std::string describe_file(const ArrayInput& input) {
  return fmt::format("the file \"{}\"", input.path.string());
}

// What readers must check in a file of type `stored`, as `check_elements` and `check_ids` would.
std::vector<IntegerLimit> limits_of(const Planned& planned, const ArrayInput& input, DType stored) {
  const Ir& graph = *planned.graph;
  std::vector<IntegerLimit> limits;
  if (is_float(stored)) {
    check_elements(graph, input.name, Array(stored, {}), describe_file(input));
    return limits;
  }
  const DType dtype = graph.type(graph.sources.at(input.name)).dtype;
  if (!is_float(dtype) && dtype != stored)
    limits.push_back({describe_source(graph, input.name), lowest_of(dtype), highest_of(dtype)});
  for (const IdRange& range : planned.id_ranges) {
    if (range.input != input.name) continue;
    const auto highest = static_cast<uint64_t>(std::max<int64_t>(range.count - 1, 0));
    limits.push_back({range.reader, range.lowest, highest, range.ignored});
  }
  return limits;
}

InputFile open_input(const Ir& graph, const ArrayInput& input) {
  try {
    return InputFile(input);
  } catch (const ValueError& error) {
    throw ValueError(describe_source(graph, input.name) + ": " + error.what());
  }
}

CheckedData check(const Planned& planned, const data::ArrayFiles& arrays, const Poll& poll) {
  const Ir& graph = *planned.graph;
  for (const auto& [name, path] : arrays.files) check_input_name(graph, name);
  ArrayOptions options{.seed = arrays.seed, .shuffle = arrays.shuffle};
  std::vector<InputFile> files;
  std::optional<size_t> first;  // The first input that has a batch dimension.
  for (const auto& [name, type] : planned.inputs) {
    const std::string what = describe_source(graph, name);
    const auto path = arrays.files.find(name);
    if (path == arrays.files.end())
      throw ValueError(what + ": the dataset has no file for it. It needs a .npy file.");
    options.inputs.push_back(
        {name, absolute_file(path->second), type.shape, batch_dim_of(graph, name)});
    const InputFile& file = files.emplace_back(open_input(graph, options.inputs.back()));
    if (!file.has_samples()) continue;
    if (!first) first = files.size() - 1;
    const InputFile& other = files[*first];
    if (file.batch() != other.batch()) {
      throw ValueError(fmt::format(
          "{}: its batch is {}, and that of \"{}\" is {}. Files feed inputs of one batch size; "
          "declare an input that does not hold samples with no batch dimension.",
          what, file.batch(), options.inputs[*first].name, other.batch()));
    }
    if (file.samples() != other.samples()) {
      throw ValueError(fmt::format(
          "{}: \"{}\" has {} samples, but \"{}\" has {}. Every file needs a row for each sample.",
          what, options.inputs.back().path.string(), file.samples(),
          options.inputs[*first].path.string(), other.samples()));
    }
  }
  std::vector<DataFile*> found;
  for (size_t i = 0; i < files.size(); ++i) {
    ArrayInput& input = options.inputs[i];
    input.limits = limits_of(planned, input, files[i].file().type().dtype);
    found.push_back(&input.file.emplace(files[i].file().file()));
  }
  const bool is_small = hash_data_files(found, poll);
  CheckedData data{.source = options,
                   .batch = first ? files[*first].batch() : 0,
                   .samples_per_epoch = first ? files[*first].samples() : 0,
                   .is_small = is_small};
  if (!is_small) return data;
  std::tie(data.hash, data.float_hash) =
      hash_arrays(options, poll, [&](const ArrayInput& input, const Array& part, int64_t at) {
        check_elements(graph, input.name, part, describe_file(input), at);
        check_ids(planned, input.name, part, describe_file(input), at);
      });
  return data;
}

template <typename Data, typename Options>
StepReaders readers_of(const Options& options) {
  return
      [data = std::make_shared<const Data>(options)](int64_t step) { return data->reader(step); };
}

}  // namespace

CheckedData check_tokens(DataOptions options, const Poll& poll) {
  Corpus corpus = open_corpus(options, poll);
  const bool is_small = hash_data_files(files_in(corpus), poll);
  options.corpus = std::make_shared<const Corpus>(std::move(corpus));
  const TokenData data(options);
  return {.source = options,
          .batch = options.batch,
          .hash = is_small ? data.validate(poll) : 0,
          .samples_per_epoch = data.samples_per_epoch(),
          .is_small = is_small,
          .omissions = describe_omissions(options)};
}

CheckedData check_dataset(const Planned& planned, const data::Dataset& dataset, const Poll& poll) {
  return std::visit([&](const auto& each) { return check(planned, each, poll); }, dataset);
}

std::string describe_samples(const DataSource& source, int64_t step) {
  try {
    const auto* tokens = std::get_if<DataOptions>(&source);
    return tokens != nullptr ? TokenData(*tokens).describe_samples(step)
                             : ArrayData(std::get<ArrayOptions>(source)).describe_samples(step);
  } catch (const ValueError& error) {
    // This is part of another error's message, which must not be lost.
    return fmt::format("samples that cannot be named, as {}", error.what());
  }
}

std::pair<uint64_t, uint64_t> hash_values(const DataSource& source, const Poll& poll) {
  if (const auto* tokens = std::get_if<DataOptions>(&source))
    return {TokenData(*tokens).validate(poll), 0};
  return hash_arrays(std::get<ArrayOptions>(source), poll);
}

StepReaders open_data(const DataSource& source) {
  const auto* tokens = std::get_if<DataOptions>(&source);
  return tokens != nullptr ? readers_of<TokenData>(*tokens)
                           : readers_of<ArrayData>(std::get<ArrayOptions>(source));
}

Arrays read_feeds(const Planned& planned, const DataSource& source, int64_t step) {
  const StepReaders readers = open_data(source);
  const Reader reader = readers(step);
  Arrays feeds;
  for (const auto& [name, type] : planned.inputs) feeds[name] = reader(name, whole_box(type.shape));
  return feeds;
}

}  // namespace shardwright::internal
