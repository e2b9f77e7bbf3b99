// Reading boxes of a checkpoint's tensors.

#include "core/base/boxes.h"
#include "core/io/safetensors.h"
#include "core/io/types_proto.h"
#include "parallel/layout/region.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/finite.h"
#include "runtime/checkpoint/index.h"
#include "runtime/checkpoint/manifest.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using StoredPiece = proto::Index::Piece;

// Linux lets a process have 65,530 mappings.
constexpr size_t kMostOpenFiles = 16384;

Region box_region(const Box& box) {
  Region region;
  for (const Range& range : box) region.push_back({range});
  return region;
}

// The index holds nothing that the manifest does not, so a checkpoint opens without it too.
CheckpointIndex open_index(const fs::path& folder) {
  const fs::path manifest = folder / kManifestName;
  const std::optional<ManifestHead> head = read_head(manifest);
  if (!head || !is_plain_name(head->index) || !is_stored(folder / head->index))
    return {manifest, read_manifest(manifest)};
  CheckpointIndex index(folder / head->index);
  if (index.summary().hash() == head->hash && index.manifest_bytes() == head->bytes) return index;
  read_manifest(manifest);  // This throws if the fault is the manifest's.
  refuse_file(folder / head->index, "is damaged: it is the index of another checkpoint");
}

RunState state_in(const proto::Manifest& manifest) {
  return {.step = manifest.step(),
          .seed = manifest.seed(),
          .model = load_attrs(manifest.model()),
          .settings = load_attrs(manifest.settings()),
          .samples_seen = manifest.samples_seen(),
          .data_hash = manifest.data_hash(),
          .updates = manifest.version() < 2 ? manifest.step() : manifest.updates(),
          .is_timed = manifest.is_timed(),
          .data = load_attrs(manifest.data())};
}

}  // namespace

struct Checkpoint::State {
  struct OpenFile {
    SafetensorsFile contents;
    std::set<const char*> checked;  // The chunks that have matched their hashes.
  };

  explicit State(const fs::path& folder)
      : folder(folder), index(open_index(folder)), run(state_in(index.summary())) {}

  OpenFile& open(const proto::Manifest::File& record) {
    if (const auto found = files.find(record.name()); found != files.end()) return found->second;
    if (files.size() == kMostOpenFiles) files.clear();
    const fs::path path = folder / record.name();
    const MappedFile file = map_stored(path);
    if (std::ssize(file.bytes()) != record.bytes()) {
      refuse_file(path, fmt::format("has {} bytes, and had {} when it was saved",
                                    file.bytes().size(), record.bytes()));
    }
    if (stored_hash(SafetensorsFile::header_of(file)) != record.header_hash()) {
      refuse_file(path, "is damaged: its header does not match its hash");
    }
    return files.try_emplace(record.name(), OpenFile{SafetensorsFile(file, path)}).first->second;
  }

  // Calls `use` with the bytes that a view of the piece spans, once they have matched their hashes.
  void with_bytes(const StoredPiece& stored, const View& view,
                  const std::function<void(std::string_view)>& use) {
    const proto::Manifest::Piece& piece = stored.piece();
    auto& [file, checked] = open(stored.file());
    const auto entry = file.entries().find(piece.key());
    if (entry == file.entries().end() ||
        entry->second.type != TensorType{view.dtype, shape_of(box_of(piece))}) {
      refuse_file(folder / stored.file().name(),
                  fmt::format("does not hold \"{}\" as the manifest says", piece.key()));
    }
    const std::string_view bytes = entry->second.bytes;
    const Range stretch = {view.offset * size_of(view.dtype), reach(view)};
    const int64_t chunk_bytes = index.summary().chunk_bytes();
    for (int64_t number = stretch.begin / chunk_bytes; number <= (stretch.end - 1) / chunk_bytes;
         ++number) {
      const std::string_view chunk = bytes.substr(number * chunk_bytes, chunk_bytes);
      if (checked.contains(chunk.data())) continue;
      if (stored_hash(chunk) != piece.hashes(static_cast<int>(number))) {
        refuse_file(folder / stored.file().name(),
                    fmt::format("is damaged: \"{}\" does not match its hash", piece.key()));
      }
      checked.insert(chunk.data());
    }
    use(bytes.substr(stretch.begin, stretch.size()));
    file.file().release(bytes);
  }

  bool passes(const std::string& name, DType dtype, std::string_view bytes) const {
    return !untrained || is_finite(name, dtype, bytes, *untrained);
  }

  void verify(const proto::Index::Tensor& tensor, const Box& box,
              const std::function<bool(const std::string&)>& chosen) {
    const DType dtype = type_of(tensor.type()).dtype;
    index.for_each_piece(tensor, box, [&](const StoredPiece& stored) {
      if (chosen && !chosen(stored.file().name())) return;
      const View whole = dense_view(0, {dtype, shape_of(box_of(stored.piece()))});
      with_bytes(stored, whole, [&](std::string_view bytes) {
        if (passes(tensor.type().name(), dtype, bytes)) return;
        refuse_file(
            folder / stored.file().name(),
            fmt::format("holds values of \"{}\" that are not finite", tensor.type().name()));
      });
    });
  }

  fs::path folder;
  CheckpointIndex index;
  RunState run;
  std::optional<PortNames> untrained;  // Set if values must be finite.
  std::optional<std::map<std::string, TensorType, std::less<>>> types;
  std::map<std::string, OpenFile> files;
};

Checkpoint::Checkpoint(const fs::path& folder) : state_(std::make_unique<State>(folder)) {}

Checkpoint::~Checkpoint() = default;

const RunState& Checkpoint::state() const { return state_->run; }

const std::map<std::string, TensorType, std::less<>>& Checkpoint::tensors() const {
  if (state_->types) return *state_->types;
  std::map<std::string, TensorType, std::less<>> types;
  state_->index.for_each_tensor([&](const proto::Index::Tensor& tensor) {
    types[tensor.type().name()] = type_of(tensor.type());
  });
  return state_->types.emplace(std::move(types));
}

const std::string& Checkpoint::not_finite() const { return state_->index.summary().not_finite(); }

void Checkpoint::require_finite(PortNames untrained) { state_->untrained = std::move(untrained); }

Array Checkpoint::read(const std::string& name, const Box& box) {
  const std::optional<proto::Index::Tensor> tensor = state_->index.find(name);
  if (!tensor) refuse_file(state_->folder, fmt::format("has no tensor \"{}\"", name));
  const TensorType type = type_of(tensor->type());
  if (!lies_within(box, type.shape)) {
    refuse_file(state_->folder, fmt::format("holds \"{}\" as {}, which has no part {}", name,
                                            describe(type), slice_text(box)));
  }
  Array array(type.dtype, shape_of(box));
  const int64_t width = size_of(type.dtype);
  const Region wanted = box_region(box);
  state_->index.for_each_piece(*tensor, box, [&](const StoredPiece& piece) {
    const Region stored = box_region(box_of(piece.piece()));
    for (const Call& copy : copies_of(intersect(stored, wanted), {stored}, {wanted}, type.dtype)) {
      const View& from = copy.inputs[0];
      const View& to = copy.outputs[0];
      state_->with_bytes(piece, from, [&](std::string_view bytes) {
        copy_strided(from.shape, width, reinterpret_cast<const std::byte*>(bytes.data()),
                     from.strides, &array.bytes()[to.offset * width], to.strides);
      });
    }
  });
  // Going through the pieces again finds the file to name.
  if (!state_->passes(name, type.dtype, as_text(array.bytes())))
    state_->verify(*tensor, box, nullptr);
  return array;
}

Reader Checkpoint::reader() {
  return [this](const std::string& name, const Box& box) { return read(name, box); };
}

void Checkpoint::verify_manifest() const {
  const fs::path path = state_->folder / kManifestName;
  const StoredFile file(path);
  if (has_own_hash(file.read(0, file.size()), state_->index.summary().hash())) return;
  read_manifest(path);  // This says what is wrong, if it can.
  refuse_file(path, "has changed since it was opened");
}

void Checkpoint::verify(const std::function<bool(const std::string&)>& chosen) {
  verify_manifest();
  state_->index.for_each_tensor([&](const proto::Index::Tensor& tensor) {
    state_->verify(tensor, whole_box(type_of(tensor.type()).shape), chosen);
  });
}

}  // namespace shardwright::internal
