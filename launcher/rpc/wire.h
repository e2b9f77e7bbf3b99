// Messages with attachments, over a gRPC stream. Only source files include this header.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/rpc/endpoint.h"
#include "proto/worker.pb.h"
#include "runtime/data/data_source.h"
#include "runtime/exec/executor.h"

namespace shardwright::internal {

// Well under the 4 MiB at which gRPC refuses a message.
constexpr size_t kChunkBytes = size_t{1} << 20;

constexpr const char* kAuthorizationKey = "authorization";
inline std::string authorization(const std::string& token) { return "Bearer " + token; }
// Compares the token in constant time.
bool is_authorized(std::string_view header, const std::string& token);

// Throws the ValueError for an address on which this process cannot listen.
[[noreturn]] void refuse_address(const std::string& address);

// The channel arguments that end a connection after about `patience` of silence. None for 0.
std::map<std::string, int> keepalive_settings(Seconds patience);

// Makes text fit for a protobuf `string` field, which must be UTF-8. Other bytes become U+FFFD.
std::string as_utf8(std::string text);

// A command or a report, with its attachment put together again.
template <typename Body>
struct Envelope {
  Body body;
  std::string attachment;
};

// Writes a message, with its attachment in chunks. Returns false if the stream has ended.
template <typename Stream, typename Body>
bool write_envelope(Stream& stream, Body body, std::string_view attachment) {
  for (; attachment.size() > kChunkBytes; attachment.remove_prefix(kChunkBytes)) {
    Body chunk;
    chunk.set_data(attachment.data(), kChunkBytes);
    if (!stream.Write(chunk)) return false;
  }
  body.set_data(std::string(attachment));
  return stream.Write(body);
}

// Reads a message and its attachment, and calls `heard` for each chunk. Returns nothing if the
// stream has ended.
template <typename Body, typename Stream>
std::optional<Envelope<Body>> read_envelope(Stream& stream,
                                            const std::function<void()>& heard = {}) {
  Envelope<Body> envelope;
  while (stream.Read(&envelope.body)) {
    if (heard) heard();
    envelope.attachment += envelope.body.data();
    envelope.body.clear_data();
    if (envelope.body.kind_case() != Body::KIND_NOT_SET) return envelope;
  }
  return std::nullopt;
}

rpc::Piece piece_header(const std::string& name, DType dtype, const Shape& shape, const Box& box);

// A header and an attachment that do not agree are an Error.
Piece make_piece(const rpc::Piece& header, std::string_view attachment);

rpc::Activity store_activity(const ActivitySnapshot& snapshot);
ActivitySnapshot load_activity(const rpc::Activity& activity);

rpc::Report::Stats store_stats(const StepStats& stats);
StepStats load_stats(const rpc::Report::Stats& stats);

rpc::Command::UseData store_source(const DataSource& source);
DataSource load_source(const rpc::Command::UseData& use);

}  // namespace shardwright::internal
