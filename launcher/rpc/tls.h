// A job's own certificate.
#pragma once

#include "launcher/rpc/endpoint.h"

namespace shardwright::internal {

// What every certificate is made out to. Clients trust the job's alone, so no host's name matters.
constexpr const char* kTlsName = "shardwright";

// Gives the endpoint a new key, and a certificate signed with it.
void add_certificate(Endpoint& endpoint);

}  // namespace shardwright::internal
