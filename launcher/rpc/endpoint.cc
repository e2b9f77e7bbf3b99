#include "launcher/rpc/endpoint.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/io/files.h"

namespace shardwright::internal {

void write_job_file(const std::filesystem::path& folder, const JobFile& job) {
  nlohmann::ordered_json json = {{"version", kRunFormatVersion},
                                 {"address", job.endpoint.address},
                                 {"other_addresses", job.endpoint.other_addresses},
                                 {"token", job.endpoint.token},
                                 {"launch", job.launch}};
  if (!job.endpoint.key.empty())
    json.update({{"certificate", job.endpoint.certificate}, {"key", job.endpoint.key}});
  write_atomically(folder / kJobFile, json.dump(2) + "\n", 0600);
}

std::optional<JobFile> read_job_file(const std::filesystem::path& folder) {
  names_in(folder);  // A listing makes an NFS client forget that the file was missing.
  try {
    const auto json = nlohmann::json::parse(std::ifstream(folder / kJobFile));
    return JobFile{
        {json.at("address"), json.at("token"), json.value("certificate", ""), json.value("key", ""),
         json.value("other_addresses", std::vector<std::string>())},
        json.value("launch", "")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

// The interval grows with the job, so that up to 2,000 ranks the coordinator gets at most 500
// heartbeats a second.
Seconds heartbeat_interval(int ranks) { return Seconds(std::clamp(ranks / 500.0, 0.2, 4.0)); }

}  // namespace shardwright::internal
