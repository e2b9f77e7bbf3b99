// Saving a checkpoint. Each rank leaves a receipt, which is a manifest of its own pieces in
// Protobuf's binary form, and the commit merges the receipts.
#include <optional>

#include "core/base/boxes.h"
#include "core/io/safetensors.h"
#include "core/io/types_proto.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/finite.h"
#include "runtime/checkpoint/index.h"
#include "runtime/checkpoint/manifest.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChunkBytes = 1 << 20;
// A file's header has room for about 150 pieces. A rank with more starts another file.
constexpr int64_t kHeaderBytes = 16 << 10;

fs::path receipt_path(const fs::path& folder, int rank) {
  return folder / fmt::format("rank-{:05}.receipt", rank);
}

void refuse_if_committed(const fs::path& folder) {
  std::error_code ignored;
  if (fs::exists(folder / kManifestName, ignored)) {
    throw Error(fmt::format("\"{}\" already holds a checkpoint", folder.string()));
  }
}

class RankWriter {
 public:
  RankWriter(fs::path folder, int rank, const PortNames& untrained)
      : folder_(std::move(folder)), rank_(rank), untrained_(untrained) {}

  void add(const Piece& piece) {
    if (!lies_within(piece.box, piece.shape) || piece.data.shape() != shape_of(piece.box)) {
      throw Error(fmt::format("a piece of \"{}\" does not fit its box", piece.name));
    }
    proto::Manifest::Tensor* tensor = receipt_.add_tensors();
    tensor->set_name(piece.name);
    tensor->set_dtype(kStoredDTypes.store(piece.data.dtype()));
    store_numbers(piece.shape, tensor->mutable_shape());
    if (piece.data.size() > 0) write(piece, *tensor->add_pieces());
    if (receipt_.not_finite().empty() &&
        !is_finite(piece.name, piece.data.dtype(), as_text(piece.data.bytes()), untrained_))
      receipt_.set_not_finite(piece.name);
  }

  void finish() {
    finish_file();
    write_atomically(receipt_path(folder_, rank_), receipt_.SerializeAsString());
  }

 private:
  void write(const Piece& piece, proto::Manifest::Piece& record) {
    const std::string key = piece.name + slice_text(piece.box);
    while (!file_ || !file_->try_add(key, piece.data)) {
      start_file(std::max(kHeaderBytes, SafetensorsWriter::header_bytes_for(key, piece.data)));
    }
    record.set_file(receipt_.files_size() - 1);
    record.set_key(key);
    for (const Range& range : piece.box) {
      record.add_begin(range.begin);
      record.add_end(range.end);
    }
    const std::string_view bytes = as_text(piece.data.bytes());
    for (size_t at = 0; at < bytes.size(); at += kChunkBytes) {
      record.add_hashes(stored_hash(bytes.substr(at, kChunkBytes)));
    }
  }

  void start_file(int64_t header_bytes) {
    finish_file();
    const std::string name = fmt::format("rank-{:05}-{}.safetensors", rank_, receipt_.files_size());
    receipt_.add_files()->set_name(name);
    file_.emplace(folder_ / name, header_bytes);
  }

  void finish_file() {
    if (!file_) return;
    proto::Manifest::File& record = *receipt_.mutable_files()->rbegin();
    record.set_header_hash(stored_hash(file_->finish()));
    record.set_bytes(file_->bytes());
  }

  fs::path folder_;
  int rank_;
  const PortNames& untrained_;
  proto::Manifest receipt_;
  std::optional<SafetensorsWriter> file_;
};

proto::Manifest merge_receipts(const fs::path& folder, int ranks) {
  proto::Manifest manifest;
  std::map<std::string, proto::Manifest::Tensor> tensors;
  for (int rank = 0; rank < ranks; ++rank) {
    proto::Manifest receipt;
    const fs::path path = receipt_path(folder, rank);
    const StoredFile file(path);
    if (!receipt.ParseFromString(file.read(0, file.size()))) refuse_file(path, "is damaged");
    if (manifest.not_finite().empty()) manifest.set_not_finite(receipt.not_finite());
    for (proto::Manifest::Tensor& part : *receipt.mutable_tensors()) {
      for (auto& piece : *part.mutable_pieces())
        piece.set_file(piece.file() + manifest.files_size());
      const auto [whole, is_first] = tensors.try_emplace(part.name(), part);
      if (type_of(whole->second) != type_of(part)) {
        throw ValueError(
            fmt::format("the ranks disagree on the type or shape of \"{}\"", part.name()));
      }
      if (!is_first) whole->second.mutable_pieces()->MergeFrom(part.pieces());
    }
    manifest.mutable_files()->MergeFrom(receipt.files());
  }
  for (auto& [name, tensor] : tensors) *manifest.add_tensors() = std::move(tensor);
  manifest.set_chunk_bytes(kChunkBytes);
  check_manifest(manifest);
  return manifest;
}

}  // namespace

fs::path checkpoint_folder(const fs::path& out, int64_t step) {
  return out / "checkpoints" / fmt::format("step-{:08}", step);
}

void save_rank(const fs::path& folder, int rank, const PieceSource& pieces,
               const PortNames& untrained) {
  refuse_if_committed(folder);
  std::error_code error;
  fs::create_directories(folder, error);
  // The receipt of an earlier attempt must not vouch for files that are about to change.
  if (!error) fs::remove(receipt_path(folder, rank), error);
  if (error)
    throw Error(fmt::format("cannot write in \"{}\": {}", folder.string(), error.message()));
  RankWriter writer(folder, rank, untrained);
  pieces([&](const Piece& piece) { writer.add(piece); });
  writer.finish();
}

proto::Manifest gather_manifest(const fs::path& folder, int ranks, const RunState& state) {
  refuse_if_committed(folder);
  proto::Manifest manifest;
  try {
    manifest = merge_receipts(folder, ranks);
  } catch (const ValueError& error) {
    throw Error(
        fmt::format("the checkpoint \"{}\" is incomplete: {}", folder.string(), error.what()));
  }
  manifest.set_step(state.step);
  manifest.set_seed(state.seed);
  store_attrs(state.model, manifest.mutable_model());
  store_attrs(state.settings, manifest.mutable_settings());
  manifest.set_samples_seen(state.samples_seen);
  manifest.set_data_hash(state.data_hash);
  manifest.set_updates(state.updates);
  manifest.set_is_timed(state.is_timed);
  store_attrs(state.data, manifest.mutable_data());
  manifest.set_index(std::string(kIndexName));
  return manifest;
}

void write_manifest(const fs::path& folder, proto::Manifest manifest) {
  const std::string text = manifest_text(manifest);
  OutputFile index(folder / manifest.index());
  index.write(0, index_bytes(manifest, std::ssize(text)));
  index.sync();
  write_atomically(folder / kManifestName, text);
  std::error_code ignored;
  for (const std::string& name : names_in(folder)) {
    if (name.starts_with("rank-") && name.ends_with(".receipt")) fs::remove(folder / name, ignored);
  }
}

void commit_checkpoint(const fs::path& folder, int ranks, const RunState& state) {
  write_manifest(folder, gather_manifest(folder, ranks, state));
  sync_folder(folder / "..");
}

}  // namespace shardwright::internal
