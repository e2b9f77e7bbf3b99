#include "runtime/checkpoint/index.h"

#include <algorithm>
#include <span>

#include "core/base/boxes.h"
#include "core/io/types_proto.h"
#include "runtime/checkpoint/manifest.h"

namespace shardwright::internal {
namespace {

constexpr int64_t kFanOut = 128;
constexpr int kMostHeight = 8;
constexpr int64_t kWord = sizeof(int64_t);
constexpr int64_t kBlockNameBytes = 3 * kWord;
constexpr std::string_view kMalformed = "a record is malformed";

Box key_of(const std::string& name) {
  const auto key = static_cast<int64_t>(stored_hash(name) >> 2);
  return {{key, key + 1}};
}

void append_word(std::string& bytes, uint64_t word) {
  bytes.append(reinterpret_cast<const char*>(&word), sizeof word);
}

// A block that has been written, and the box that bounds all that it leads to.
struct Child {
  Box box;
  int64_t offset = 0;
  int64_t bytes = 0;
  uint64_t hash = 0;

  void append_to(std::string& node) const {
    append_word(node, offset);
    append_word(node, bytes);
    append_word(node, hash);
    for (const Range& range : box) {
      append_word(node, range.begin);
      append_word(node, range.end);
    }
  }
};

Box bounds_of(std::span<const Child> children) {
  Box bounds = children[0].box;
  for (const Child& child : children) {
    for (size_t d = 0; d < bounds.size(); ++d) {
      bounds[d] = {std::min(bounds[d].begin, child.box[d].begin),
                   std::max(bounds[d].end, child.box[d].end)};
    }
  }
  return bounds;
}

// The dimension along which the most boxes lie side by side.
size_t most_divided(std::span<const Child> children) {
  const Box bounds = bounds_of(children);
  std::vector<double> shares(bounds.size());
  for (const Child& child : children) {
    for (size_t d = 0; d < bounds.size(); ++d)
      shares[d] += static_cast<double>(child.box[d].size()) / static_cast<double>(bounds[d].size());
  }
  return std::ranges::min_element(shares) - shares.begin();
}

class IndexWriter {
 public:
  Child add(Box box, std::string_view block) {
    Child child = {std::move(box), std::ssize(bytes_), std::ssize(block), stored_hash(block)};
    bytes_ += block;
    return child;
  }

  proto::Index::Tree add_tree(std::vector<Child> records) {
    proto::Index::Tree tree;
    if (records.empty()) return tree;
    int64_t under_child = 1;
    for (tree.set_height(1); under_child * kFanOut < std::ssize(records); under_child *= kFanOut)
      tree.set_height(tree.height() + 1);
    const Child top = add_node(records, under_child);
    tree.mutable_top()->set_offset(top.offset);
    tree.mutable_top()->set_bytes(top.bytes);
    tree.mutable_top()->set_hash(top.hash);
    return tree;
  }

  std::string finish(const proto::Index& root) {
    add({}, root.SerializeAsString()).append_to(bytes_);
    return std::move(bytes_);
  }

 private:
  // Each child of the node leads to at most `under_child` of the records.
  Child add_node(std::span<Child> records, int64_t under_child) {
    std::string node;
    add_children(records, under_child, node);
    return add(bounds_of(records), node);
  }

  // Halves the records, as a k-d tree does, until each part fits under one child.
  void add_children(std::span<Child> records, int64_t under_child, std::string& node) {
    if (under_child == 1) {
      for (const Child& record : records) record.append_to(node);
      return;
    }
    const int64_t children = (std::ssize(records) + under_child - 1) / under_child;
    if (children == 1) return add_node(records, under_child / kFanOut).append_to(node);
    const int64_t half = children / 2 * under_child;
    const size_t along = most_divided(records);
    std::ranges::nth_element(records, records.begin() + half, [&](const Child& a, const Child& b) {
      if (a.box[along].begin != b.box[along].begin) return a.box[along].begin < b.box[along].begin;
      return std::ranges::lexicographical_compare(a.box, b.box, {}, &Range::begin, &Range::begin);
    });
    add_children(records.first(half), under_child, node);
    add_children(records.subspan(half), under_child, node);
  }

  std::string bytes_;
};

int64_t elements_in_both(const Box& a, const Box& b) {
  int64_t count = 1;
  for (size_t d = 0; d < a.size(); ++d)
    count *= std::max<int64_t>(std::min(a[d].end, b[d].end) - std::max(a[d].begin, b[d].begin), 0);
  return count;
}

}  // namespace

std::string index_bytes(const proto::Manifest& manifest, int64_t manifest_bytes) {
  IndexWriter writer;
  std::vector<Child> tensors;
  proto::Index::Piece record;
  for (const proto::Manifest::Tensor& tensor : manifest.tensors()) {
    std::vector<Child> pieces;
    for (const proto::Manifest::Piece& piece : tensor.pieces()) {
      *record.mutable_piece() = piece;
      *record.mutable_file() = manifest.files(piece.file());
      pieces.push_back(writer.add(box_of(piece), record.SerializeAsString()));
    }
    proto::Index::Tensor entry;
    entry.mutable_type()->set_name(tensor.name());
    entry.mutable_type()->set_dtype(tensor.dtype());
    *entry.mutable_type()->mutable_shape() = tensor.shape();
    *entry.mutable_pieces() = writer.add_tree(std::move(pieces));
    tensors.push_back(writer.add(key_of(tensor.name()), entry.SerializeAsString()));
  }
  proto::Index root;
  *root.mutable_summary() = summary_of(manifest);
  root.set_manifest_bytes(manifest_bytes);
  *root.mutable_tensors() = writer.add_tree(std::move(tensors));
  return writer.finish(root);
}

CheckpointIndex::CheckpointIndex(const std::filesystem::path& path) : path_(path) {
  read_root(file_.emplace(path).size());
}

CheckpointIndex::CheckpointIndex(std::filesystem::path manifest_path,
                                 const proto::Manifest& manifest)
    : path_(std::move(manifest_path)), in_memory_(index_bytes(manifest, 0)) {
  read_root(std::ssize(in_memory_));
}

void CheckpointIndex::read_root(int64_t size) {
  const std::string name = read(size - kBlockNameBytes, kBlockNameBytes);
  const Block block = {number_at<int64_t>(name, 0), number_at<int64_t>(name, kWord),
                       number_at<uint64_t>(name, 2 * kWord)};
  require(root_.ParseFromString(read(block)) && summary().chunk_bytes() > 0, kMalformed);
}

std::optional<proto::Index::Tensor> CheckpointIndex::find(const std::string& name) const {
  std::optional<proto::Index::Tensor> found;
  search_tensors(key_of(name), [&](const proto::Index::Tensor& tensor) {
    if (tensor.type().name() == name) found = tensor;
  });
  return found;
}

void CheckpointIndex::for_each_tensor(
    const std::function<void(const proto::Index::Tensor&)>& take) const {
  search_tensors({{0, INT64_MAX}}, take);
}

void CheckpointIndex::search_tensors(
    const Box& keys, const std::function<void(const proto::Index::Tensor&)>& take) const {
  proto::Index::Tensor tensor;
  search(root_.tensors(), keys, [&](const std::string& record) {
    require(tensor.ParseFromString(record) && has_sound_size(type_of(tensor.type())), kMalformed);
    take(tensor);
  });
}

void CheckpointIndex::for_each_piece(
    const proto::Index::Tensor& tensor, const Box& box,
    const std::function<void(const proto::Index::Piece&)>& take) const {
  int64_t lacking = element_count(shape_of(box));
  if (lacking == 0) return;
  const TensorType type = type_of(tensor.type());
  proto::Index::Piece piece;
  search(tensor.pieces(), box, [&](const std::string& record) {
    require(piece.ParseFromString(record) && is_plain_name(piece.file().name()) &&
                fault_in(piece.piece(), type, summary().chunk_bytes()).empty(),
            kMalformed);
    lacking -= elements_in_both(box_of(piece.piece()), box);
    require(lacking >= 0, "its pieces overlap");
    take(piece);
  });
  require(lacking == 0, "its pieces leave a gap");
}

void CheckpointIndex::search(const proto::Index::Tree& tree, const Box& box,
                             const TakeRecord& take) const {
  require(tree.height() >= 0 && tree.height() <= kMostHeight, kMalformed);
  if (tree.height() > 0)
    search({tree.top().offset(), tree.top().bytes(), tree.top().hash()}, tree.height(), box, take);
}

void CheckpointIndex::search(const Block& block, int height, const Box& box,
                             const TakeRecord& take) const {
  const std::string node = read(block);
  if (height == 0) return take(node);
  const int64_t child_bytes = kBlockNameBytes + 2 * kWord * std::ssize(box);
  require(std::ssize(node) % child_bytes == 0, kMalformed);
  for (int64_t at = 0; at < std::ssize(node); at += child_bytes) {
    const auto word = [&](size_t i) {
      return number_at<int64_t>(node, at + static_cast<int64_t>(i) * kWord);
    };
    bool meets = true;
    for (size_t d = 0; meets && d < box.size(); ++d)
      meets = word(3 + 2 * d) < box[d].end && box[d].begin < word(4 + 2 * d);
    if (meets) search({word(0), word(1), static_cast<uint64_t>(word(2))}, height - 1, box, take);
  }
}

std::string CheckpointIndex::read(int64_t offset, int64_t bytes) const {
  return file_ ? file_->read(offset, bytes) : in_memory_.substr(offset, bytes);
}

std::string CheckpointIndex::read(const Block& block) const {
  std::string bytes = read(block.offset, block.bytes);
  require(stored_hash(bytes) == block.hash, "it does not match its hash");
  return bytes;
}

void CheckpointIndex::require(bool holds, std::string_view problem) const {
  if (!holds) refuse_file(path_, fmt::format("is damaged: {}", problem));
}

}  // namespace shardwright::internal
