// Quantities as people read them.
#pragma once

#include <string>

namespace shardwright::internal {

std::string show_bytes(double bytes);       // "1.5 GiB"
std::string show_flops(double flops);       // "42.6 GFLOP"
std::string show_seconds(double seconds);   // "41.5 ms"
std::string show_duration(double seconds);  // "0:07", "2:05:00"

}  // namespace shardwright::internal
