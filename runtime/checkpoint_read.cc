// Reading boxes of a checkpoint's tensors.

#include "parallel/types_proto.h"
#include "runtime/boxes.h"
#include "runtime/checkpoint.h"
#include "runtime/checkpoint_manifest.h"
#include "runtime/safetensors.h"

namespace shardwright::internal {
namespace {

using StoredPiece = proto::Manifest::Piece;

// Empty along some dimension if they do not meet.
Box overlap(Box a, const Box& b) {
  for (size_t d = 0; d < a.size(); ++d) {
    a[d].begin = std::max(a[d].begin, b[d].begin);
    a[d].end = std::max(a[d].begin, std::min(a[d].end, b[d].end));
  }
  return a;
}

// The bytes from the first element of `part` to the end of its last, in a dense copy of `whole`.
Range stretch_of(const Box& part, const Box& whole, int64_t width) {
  const Shape strides = dense_strides(shape_of(whole));
  Range bytes = {0, width};
  for (size_t d = 0; d < part.size(); ++d) {
    bytes.begin += (part[d].begin - whole[d].begin) * strides[d] * width;
    bytes.end += (part[d].end - 1 - whole[d].begin) * strides[d] * width;
  }
  return bytes;
}

}  // namespace

struct Checkpoint::State {
  std::filesystem::path path_of(int file) const { return folder / manifest.files(file).name(); }

  const SafetensorsFile& open(int index) {
    if (const auto found = files.find(index); found != files.end()) return found->second;
    const proto::Manifest::File& record = manifest.files(index);
    const std::filesystem::path path = path_of(index);
    const MappedFile file(path);
    if (std::ssize(file.bytes()) != record.bytes()) {
      refuse_file(path, fmt::format("has {} bytes, and had {} when it was saved",
                                    file.bytes().size(), record.bytes()));
    }
    if (stored_hash(SafetensorsFile::header_of(file)) != record.header_hash()) {
      refuse_file(path, "is damaged: its header does not match its hash");
    }
    return files.try_emplace(index, file, path).first->second;
  }

  // Calls `use` with the bytes of the piece that hold `part`, once they have matched their hashes.
  void with_bytes(const StoredPiece& piece, DType dtype, const Box& part,
                  const std::function<void(const std::byte*)>& use) {
    const SafetensorsFile& file = open(piece.file());
    const Box box = box_of(piece);
    const auto entry = file.entries().find(piece.key());
    if (entry == file.entries().end() || entry->second.type != TensorType{dtype, shape_of(box)}) {
      refuse_file(path_of(piece.file()),
                  fmt::format("does not hold \"{}\" as the manifest says", piece.key()));
    }
    const std::string_view bytes = entry->second.bytes;
    const Range stretch = stretch_of(part, box, size_of(dtype));
    const int64_t chunk_bytes = manifest.chunk_bytes();
    for (int64_t chunk = stretch.begin / chunk_bytes; chunk <= (stretch.end - 1) / chunk_bytes;
         ++chunk) {
      if (stored_hash(bytes.substr(chunk * chunk_bytes, chunk_bytes)) !=
          piece.hashes(static_cast<int>(chunk))) {
        refuse_file(path_of(piece.file()),
                    fmt::format("is damaged: \"{}\" does not match its hash", piece.key()));
      }
    }
    if (use) use(reinterpret_cast<const std::byte*>(bytes.data()) + stretch.begin);
    file.file().release(bytes);
  }

  std::filesystem::path folder;
  proto::Manifest manifest;
  RunState run;
  std::map<std::string, TensorType, std::less<>> types;
  std::map<std::string_view, const proto::Manifest::Tensor*> tensors;
  std::map<int, SafetensorsFile> files;
};

Checkpoint::Checkpoint(const std::filesystem::path& folder) : state_(std::make_unique<State>()) {
  state_->folder = folder;
  const proto::Manifest& manifest = state_->manifest = read_manifest(folder / kManifestName);
  state_->run = {.step = manifest.step(),
                 .seed = manifest.seed(),
                 .model = load_attrs(manifest.model()),
                 .settings = load_attrs(manifest.settings()),
                 .samples_seen = manifest.samples_seen(),
                 .data_hash = manifest.data_hash()};
  for (const auto& tensor : manifest.tensors()) {
    state_->types[tensor.name()] = type_of(tensor);
    state_->tensors[tensor.name()] = &tensor;
  }
}

Checkpoint::~Checkpoint() = default;

const RunState& Checkpoint::state() const { return state_->run; }

const std::map<std::string, TensorType, std::less<>>& Checkpoint::tensors() const {
  return state_->types;
}

Array Checkpoint::read(const std::string& name, const Box& box) {
  const auto found = state_->types.find(name);
  if (found == state_->types.end())
    refuse_file(state_->folder, fmt::format("has no tensor \"{}\"", name));
  const TensorType& type = found->second;
  if (!lies_within(box, type.shape)) {
    refuse_file(state_->folder, fmt::format("holds \"{}\" as {}, which has no part {}", name,
                                            describe(type), slice_text(box)));
  }
  const int64_t width = size_of(type.dtype);
  Array array(type.dtype, shape_of(box));
  for (const StoredPiece& piece : state_->tensors.at(name)->pieces()) {
    const Box stored = box_of(piece);
    const Box part = overlap(stored, box);
    if (element_count(shape_of(part)) == 0) continue;
    state_->with_bytes(piece, type.dtype, part, [&](const std::byte* from) {
      copy_strided(shape_of(part), width, from, dense_strides(shape_of(stored)),
                   array.bytes().data() + stretch_of(part, box, width).begin,
                   dense_strides(array.shape()));
    });
  }
  return array;
}

Reader Checkpoint::reader() {
  return [this](const std::string& name, const Box& box) { return read(name, box); };
}

void Checkpoint::verify() {
  for (const auto& tensor : state_->manifest.tensors()) {
    for (const StoredPiece& piece : tensor.pieces()) {
      state_->with_bytes(piece, type_of(tensor).dtype, box_of(piece), nullptr);
    }
  }
}

}  // namespace shardwright::internal
