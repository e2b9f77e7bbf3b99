// The index of a checkpoint: the facts of its manifest, laid out so that a rank finds the pieces of
// one box with a few small reads, however many pieces the other ranks have.
//
// The pieces of a tensor are the leaves of a packed R-tree. A node lists up to 128 children, each
// with the box that bounds all the pieces under it, and a search enters only the children whose
// boxes meet the one wanted. So with 10,000 pieces, a search for one reads two nodes and a record.
// The tensors are the leaves of one more such tree, in which the box of a tensor is the hash of its
// name. Each block is named by its offset, size and hash, as in a Merkle tree, so whatever is read
// is checked, and nothing else need be.
//
// A node is little-endian 64-bit words: for each child, its offset, size and hash, and then the
// begin and end of its box in each dimension. Records and the root are messages of `proto::Index`.
// The file ends with the root, and then the root's offset, size and hash.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "core/base/types.h"
#include "proto/checkpoint.pb.h"
#include "runtime/checkpoint/io.h"

namespace shardwright::internal {

// Serialises the index of a checked manifest, whose text is `manifest_bytes` long.
std::string index_bytes(const proto::Manifest& manifest, int64_t manifest_bytes);

// Reads an index. Damage is a ValueError that names the file.
class CheckpointIndex {
 public:
  explicit CheckpointIndex(const std::filesystem::path& path);
  // Builds an index in memory, for a checkpoint that has no index file.
  CheckpointIndex(std::filesystem::path manifest_path, const proto::Manifest& manifest);

  const proto::Manifest& summary() const { return root_.summary(); }
  int64_t manifest_bytes() const { return root_.manifest_bytes(); }

  std::optional<proto::Index::Tensor> find(const std::string& name) const;
  void for_each_tensor(const std::function<void(const proto::Index::Tensor&)>& take) const;
  // Calls `take` with each piece that overlaps the box, and then throws unless they cover it.
  void for_each_piece(const proto::Index::Tensor& tensor, const Box& box,
                      const std::function<void(const proto::Index::Piece&)>& take) const;

 private:
  struct Block {
    int64_t offset = 0;
    int64_t bytes = 0;
    uint64_t hash = 0;
  };
  using TakeRecord = std::function<void(const std::string&)>;

  void read_root(int64_t size);
  std::string read(int64_t offset, int64_t bytes) const;
  std::string read(const Block& block) const;
  void search(const proto::Index::Tree& tree, const Box& box, const TakeRecord& take) const;
  void search(const Block& block, int height, const Box& box, const TakeRecord& take) const;
  void search_tensors(const Box& keys,
                      const std::function<void(const proto::Index::Tensor&)>& take) const;
  void require(bool holds, std::string_view problem) const;

  std::filesystem::path path_;
  std::optional<StoredFile> file_;
  std::string in_memory_;
  proto::Index root_;
};

}  // namespace shardwright::internal
