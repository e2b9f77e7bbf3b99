// A checkpoint's manifest as text, and the invariants that it must satisfy.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/types.h"
#include "proto/checkpoint.pb.h"
#include "runtime/checkpoint/checkpoint.h"

namespace shardwright::internal {

constexpr std::string_view kManifestName = "manifest.json";
constexpr std::string_view kIndexName = "index.bin";

// Returns the checked manifest of what `ranks` have saved in the folder. It is an Error unless all
// have saved, and their pieces hold each element once.
proto::Manifest gather_manifest(const std::filesystem::path& folder, int ranks,
                                const RunState& state);

// Writes the index that the manifest names, and then the manifest, atomically.
void write_manifest(const std::filesystem::path& folder, proto::Manifest manifest);

// Sets the manifest's format, version and hash, and returns its JSON text.
std::string manifest_text(proto::Manifest& manifest);

// A manifest that is foreign, damaged or against the rules is a ValueError, and one of a later
// release is a LaterFormat.
proto::Manifest read_manifest(const std::filesystem::path& path);

// What the first lines of a manifest say. No hash has been checked.
struct ManifestHead {
  int version = 0;
  std::string hash;
  std::string index;  // Empty in version 1.
  int64_t bytes = 0;  // The size of the whole file.
};

// Returns nothing unless the manifest begins like one of a known version.
std::optional<ManifestHead> read_head(const std::filesystem::path& path);

// Whether `hash` is that of the text, with `hash` itself as zeros.
bool has_own_hash(std::string text, const std::string& hash);

// Throws a ValueError unless every file is in the manifest's folder, every piece has its hashes,
// and each tensor's pieces hold each of its elements once.
void check_manifest(const proto::Manifest& manifest);

bool is_plain_name(const std::string& name);
// Returns what is wrong with a piece of a tensor of that type, or "".
std::string_view fault_in(const proto::Manifest::Piece& piece, const TensorType& type,
                          int64_t chunk_bytes);

// Returns the manifest without its lists of files and tensors.
proto::Manifest summary_of(const proto::Manifest& manifest);
TensorType type_of(const proto::Manifest::Tensor& tensor);
Box box_of(const proto::Manifest::Piece& piece);

}  // namespace shardwright::internal
