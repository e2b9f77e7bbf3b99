#include "launcher/wire.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/types_proto.h"
#include "launcher/endpoint.h"

namespace shardwright::internal {

std::string version() { return SHARDWRIGHT_VERSION; }

rpc::Piece piece_header(const std::string& name, DType dtype, const Shape& shape, const Box& box) {
  rpc::Piece header;
  header.set_name(name);
  header.set_dtype(kStoredDTypes.store(dtype));
  store_numbers(shape, header.mutable_shape());
  for (const Range& range : box) {
    header.add_begin(range.begin);
    header.add_end(range.end);
  }
  return header;
}

Piece make_piece(const rpc::Piece& header, std::string_view attachment) {
  const auto require = [&](bool sound) {
    if (!sound) throw Error(fmt::format("the tensor \"{}\" arrived malformed", header.name()));
  };
  require(header.begin_size() == header.shape_size() && header.end_size() == header.shape_size());

  Piece piece{.name = header.name(), .shape = load_numbers(header.shape())};
  for (int dim = 0; dim < header.shape_size(); ++dim) {
    const Range range{header.begin(dim), header.end(dim)};
    require(0 <= range.begin && range.begin <= range.end && range.end <= piece.shape[dim]);
    piece.box.push_back(range);
  }
  piece.data = Array(kStoredDTypes.load(header.dtype()), shape_of(piece.box));
  require(piece.data.bytes().size() == attachment.size());
  std::copy(attachment.begin(), attachment.end(),
            reinterpret_cast<char*>(piece.data.bytes().data()));
  return piece;
}

rpc::Command::UseData store_source(const DataSource& source) {
  rpc::Command::UseData use;
  if (const auto* tokens = std::get_if<DataOptions>(&source)) {
    for (const std::string& path : tokens->paths) use.add_paths(std::filesystem::absolute(path));
    use.set_vocab(tokens->vocab);
    use.set_seq(tokens->seq);
    use.set_batch(tokens->batch);
    use.set_seed(tokens->seed);
    return use;
  }
  const auto& arrays = std::get<ArrayOptions>(source);
  for (const ArrayInput& input : arrays.inputs) {
    rpc::Command::UseData::Input& stored = *use.add_inputs();
    stored.set_name(input.name);
    stored.set_path(std::filesystem::absolute(input.path));
    store_numbers(input.shape, stored.mutable_shape());
    stored.set_batch_dim(input.batch_dim);
  }
  use.set_seed(arrays.seed);
  use.set_shuffle(arrays.shuffle);
  return use;
}

DataSource load_source(const rpc::Command::UseData& use) {
  if (use.paths_size() > 0) {
    return DataOptions{.paths = {use.paths().begin(), use.paths().end()},
                       .vocab = use.vocab(),
                       .seq = use.seq(),
                       .batch = use.batch(),
                       .seed = use.seed()};
  }
  ArrayOptions arrays{.seed = use.seed(), .shuffle = use.shuffle()};
  for (const auto& input : use.inputs()) {
    arrays.inputs.push_back(
        {input.name(), input.path(), load_numbers(input.shape()), input.batch_dim()});
  }
  return arrays;
}

}  // namespace shardwright::internal
