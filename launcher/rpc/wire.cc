#include "launcher/rpc/wire.h"

#include <fmt/format.h>
#include <grpc/grpc.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/io/types_proto.h"

namespace shardwright::internal {

std::string version() { return SHARDWRIGHT_VERSION; }

bool is_authorized(std::string_view header, const std::string& token) {
  const std::string wanted = authorization(token);
  if (header.size() != wanted.size()) return false;
  int difference = 0;
  for (size_t i = 0; i < header.size(); ++i) difference |= header[i] ^ wanted[i];
  return difference == 0;
}

void refuse_address(const std::string& address) {
  throw ValueError(fmt::format("cannot listen on {}: {}", address,
                               address.ends_with(":0") ? "this host has no such address"
                                                       : "the port is in use or reserved"));
}

std::map<std::string, int> keepalive_settings(Seconds patience) {
  if (patience <= Seconds(0)) return {};
  const auto milliseconds = static_cast<int>(patience.count() * 1000);
  return {{GRPC_ARG_KEEPALIVE_TIME_MS, std::clamp(milliseconds / 4, 1, 5000)},
          {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, milliseconds},
          {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0}};
}

std::string as_utf8(std::string text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return text;
  using Json = nlohmann::json;
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

rpc::Activity store_activity(const ActivitySnapshot& snapshot) {
  constexpr size_t kLongestName = 500;
  rpc::Activity activity;
  activity.set_kind(static_cast<rpc::Activity::Kind>(snapshot.kind));
  activity.set_op(as_utf8(snapshot.op.substr(0, kLongestName)));
  activity.set_step(snapshot.step);
  activity.set_progress(snapshot.progress);
  return activity;
}

ActivitySnapshot load_activity(const rpc::Activity& activity) {
  const bool known = rpc::Activity::Kind_IsValid(activity.kind());
  return {known ? static_cast<ActivityKind>(activity.kind()) : ActivityKind::kIdle, activity.op(),
          activity.step(), activity.progress()};
}

rpc::Report::Stats store_stats(const StepStats& stats) {
  rpc::Report::Stats stored;
  stored.set_compute_ms(stats.compute_ms);
  stored.set_comm_wait_ms(stats.comm_wait_ms);
  stored.set_data_wait_ms(stats.data_wait_ms);
  stored.set_matrix_flops(stats.matrix_flops);
  stored.set_bytes_sent(stats.bytes_sent);
  stored.mutable_call_ms()->Add(stats.call_ms.begin(), stats.call_ms.end());
  return stored;
}

StepStats load_stats(const rpc::Report::Stats& stats) {
  return {.compute_ms = stats.compute_ms(),
          .comm_wait_ms = stats.comm_wait_ms(),
          .data_wait_ms = stats.data_wait_ms(),
          .matrix_flops = stats.matrix_flops(),
          .bytes_sent = stats.bytes_sent(),
          .call_ms = {stats.call_ms().begin(), stats.call_ms().end()}};
}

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
