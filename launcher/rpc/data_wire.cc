// A `DataSource` as workers are sent it.
#include "core/io/types_proto.h"
#include "launcher/rpc/wire.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using UseData = rpc::Command::UseData;

void store_file(const DataFile& file, const fs::path& path, UseData::File& stored) {
  stored.set_path(path);
  stored.set_size(file.size);
  stored.set_modified(file.modified);
  stored.set_changed(file.changed);
  stored.set_hash(file.hash);
  stored.set_sampled_blocks(file.sampled_blocks);
}

DataFile load_file(const UseData::File& stored, const fs::path& path) {
  return {.path = path,
          .size = stored.size(),
          .modified = stored.modified(),
          .changed = stored.changed(),
          .hash = stored.hash(),
          .sampled_blocks = stored.sampled_blocks()};
}

void store_column(const PreparedColumn& column, UseData::Tokens::Column& stored) {
  store_file(column.file, fs::path(column.file.path).filename(), *stored.mutable_file());
  stored.set_offset(column.offset);
  stored.set_count(column.count);
}

PreparedColumn load_column(const UseData::Tokens::Column& stored, const DataFile& tokens) {
  return {load_file(stored.file(), fs::path(tokens.path).replace_filename(stored.file().path())),
          stored.offset(), stored.count()};
}

void store_corpus(const Corpus& corpus, UseData& use) {
  for (const TokenFile& file : corpus.files) {
    UseData::Tokens& stored = *use.add_files();
    store_file(file.file, fs::absolute(file.file.path), *stored.mutable_file());
    stored.set_offset(file.encoding.offset);
    stored.set_count(file.encoding.count);
    stored.set_width(file.encoding.width);
    stored.set_is_signed(file.encoding.is_signed);
    stored.set_big_endian(file.encoding.big_endian);
    stored.set_column_height(file.encoding.column_height);
    store_numbers(file.block_starts, stored.mutable_block_starts());
    if (file.documents) store_column(*file.documents, *stored.mutable_documents());
    if (file.trained) store_column(*file.trained, *stored.mutable_trained());
  }
  for (const SampleMark& mark : corpus.marks) {
    use.add_marked_samples(mark.sample);
    use.add_marked_positions(mark.position);
  }
}

Corpus load_corpus(const UseData& use) {
  Corpus corpus;
  for (const UseData::Tokens& stored : use.files()) {
    TokenFile file;
    file.file = load_file(stored.file(), stored.file().path());
    file.vocab = use.vocab();
    file.encoding = {.offset = stored.offset(),
                     .count = stored.count(),
                     .width = stored.width(),
                     .is_signed = stored.is_signed(),
                     .big_endian = stored.big_endian(),
                     .column_height = stored.column_height()};
    file.block_starts = load_numbers(stored.block_starts());
    if (stored.has_documents()) file.documents = load_column(stored.documents(), file.file);
    if (stored.has_trained()) file.trained = load_column(stored.trained(), file.file);
    corpus.add(std::move(file));
  }
  for (int i = 0; i < std::min(use.marked_samples_size(), use.marked_positions_size()); ++i)
    corpus.marks.push_back({use.marked_samples(i), use.marked_positions(i)});
  return corpus;
}

void store_input(const ArrayInput& input, UseData::Input& stored) {
  stored.set_name(input.name);
  stored.set_path(fs::absolute(input.path));
  store_numbers(input.shape, stored.mutable_shape());
  stored.set_batch_dim(input.batch_dim);
  if (input.file) store_file(*input.file, {}, *stored.mutable_file());
  for (const IntegerLimit& limit : input.limits) {
    UseData::Limit& added = *stored.add_limits();
    added.set_reader(limit.reader);
    added.set_lowest(limit.lowest);
    added.set_highest(limit.highest);
    if (limit.ignored) added.add_ignored(*limit.ignored);
  }
}

ArrayInput load_input(const UseData::Input& stored) {
  ArrayInput input{stored.name(), stored.path(), load_numbers(stored.shape()), stored.batch_dim()};
  if (stored.has_file()) input.file = load_file(stored.file(), input.path);
  for (const UseData::Limit& limit : stored.limits()) {
    input.limits.push_back({limit.reader(), limit.lowest(), limit.highest()});
    if (limit.ignored_size() > 0) input.limits.back().ignored = limit.ignored(0);
  }
  return input;
}

}  // namespace

UseData store_source(const DataSource& source) {
  UseData use;
  if (const auto* tokens = std::get_if<DataOptions>(&source)) {
    store_corpus(*tokens->corpus, use);
    use.set_too_long(tokens->too_long);
    use.set_is_packed(tokens->is_packed);
    use.set_vocab(tokens->vocab);
    use.set_seq(tokens->seq);
    use.set_batch(tokens->batch);
    use.set_seed(tokens->seed);
    return use;
  }
  const auto& arrays = std::get<ArrayOptions>(source);
  for (const ArrayInput& input : arrays.inputs) store_input(input, *use.add_inputs());
  use.set_seed(arrays.seed);
  use.set_shuffle(arrays.shuffle);
  return use;
}

DataSource load_source(const UseData& use) {
  if (use.files_size() > 0) {
    return DataOptions{.vocab = use.vocab(),
                       .seq = use.seq(),
                       .batch = use.batch(),
                       .seed = use.seed(),
                       .corpus = std::make_shared<const Corpus>(load_corpus(use)),
                       .too_long = use.too_long(),
                       .is_packed = use.is_packed()};
  }
  ArrayOptions arrays{.seed = use.seed(), .shuffle = use.shuffle()};
  for (const UseData::Input& input : use.inputs()) arrays.inputs.push_back(load_input(input));
  return arrays;
}

}  // namespace shardwright::internal
