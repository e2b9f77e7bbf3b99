#include "launcher/wire.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "launcher/endpoint.h"
#include "parallel/types_proto.h"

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

}  // namespace shardwright::internal
