#include "launcher/rpc/channel.h"

#include <grpc/grpc.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <unistd.h>

#include <atomic>

#include "core/base/error.h"
#include "launcher/rpc/tls.h"
#include "launcher/rpc/wire.h"

namespace shardwright::internal {

void claim_grpc() {
  static std::atomic<pid_t> user = 0;
  if (user != 0 && user != getpid() && grpc_is_initialized() != 0) {
    throw Error(
        "this process cannot launch a job, since it was forked from one that had launched its own, "
        "and gRPC does not survive a fork. Fork before the first launch, or start the process "
        "afresh, as multiprocessing's \"spawn\" method does.");
  }
  user = getpid();
}

std::shared_ptr<grpc::Channel> open_channel(const Endpoint& endpoint, Seconds patience) {
  claim_grpc();
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // With gRPC's shared pool, a new channel would inherit an earlier one's failure and its back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetMaxReceiveMessageSize(-1);
  for (const auto& [name, value] : keepalive_settings(patience)) arguments.SetInt(name, value);
  const bool secure = !endpoint.certificate.empty();
  if (secure) arguments.SetSslTargetNameOverride(kTlsName);
  return grpc::CreateCustomChannel(
      (endpoint.address.starts_with('[') ? "ipv6:" : "ipv4:") + endpoint.address,
      secure ? grpc::SslCredentials({.pem_root_certs = endpoint.certificate})
             : grpc::InsecureChannelCredentials(),
      arguments);
}

std::shared_ptr<grpc::Channel> connect_channel(const Endpoint& endpoint, Seconds patience) {
  std::shared_ptr<grpc::Channel> channel = open_channel(endpoint, patience);
  channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::seconds(10));
  return channel;
}

CallContext::CallContext(const Endpoint& endpoint, Seconds limit) {
  AddMetadata(kAuthorizationKey, authorization(endpoint.token));
  if (limit <= Seconds(0)) return;
  set_deadline(std::chrono::system_clock::now() +
               std::chrono::duration_cast<std::chrono::milliseconds>(limit));
}

}  // namespace shardwright::internal
