// A checkpoint's manifest as text, and the rules that it keeps.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/types.h"
#include "proto/checkpoint.pb.h"

namespace shardwright::internal {

constexpr std::string_view kManifestName = "manifest.json";

// Adds the format, the version and the hash.
std::string manifest_text(proto::Manifest manifest);

// A manifest that is foreign, newer, damaged or against the rules is a ValueError.
proto::Manifest read_manifest(const std::filesystem::path& path);

// Throws a ValueError unless every file is in the manifest's folder, every piece has its hashes,
// and each tensor's pieces hold each of its elements once.
void check_manifest(const proto::Manifest& manifest);

TensorType type_of(const proto::Manifest::Tensor& tensor);
Box box_of(const proto::Manifest::Piece& piece);

}  // namespace shardwright::internal
