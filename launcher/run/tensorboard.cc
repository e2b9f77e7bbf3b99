#include "launcher/run/tensorboard.h"

#include <fmt/format.h>

#include <bit>

#include "proto/tensorboard.pb.h"

namespace shardwright::internal {
namespace {

double unix_seconds() {
  return Seconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

template <typename Number>
std::string bytes_of(Number number) {
  const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(number);
  return {bytes.begin(), bytes.end()};
}

// The bytes, and then their CRC-32C, masked as the format asks.
std::string with_checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0x82F63B78U);
  }
  return bytes + bytes_of<uint32_t>(std::rotr(~crc, 15) + 0xA282EAD8U);
}

std::string record_of(tensorboard::Event event) {
  if (event.unix_seconds() == 0) event.set_unix_seconds(unix_seconds());
  const std::string bytes = event.SerializeAsString();
  return with_checksum(bytes_of<uint64_t>(bytes.size())) + with_checksum(bytes);
}

}  // namespace

std::string event_file_name() { return fmt::format("events.out.tfevents.{:.6f}", unix_seconds()); }

std::string start_events(int64_t first_step) {
  tensorboard::Event version;
  version.set_file_version("brain.Event:2");
  tensorboard::Event start;
  start.set_step(first_step);
  start.mutable_session()->set_status(1);
  return record_of(version) + record_of(start);
}

std::string step_event(const Metrics& metrics) {
  tensorboard::Event event;
  event.set_step(metrics.step);
  event.set_unix_seconds(metrics.ended_unix_seconds);
  for (const auto& [tag, value] : figures_of(metrics)) {
    tensorboard::Event::Scalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(tag);
    scalar.set_value(static_cast<float>(value));
  }
  return record_of(event);
}

}  // namespace shardwright::internal
