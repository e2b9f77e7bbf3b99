#include "launcher/rpc/server.h"

#include <fmt/format.h>
#include <google/protobuf/descriptor.pb.h>
#include <grpc/health/v1/health.grpc.pb.h>
#include <grpc/reflection/v1alpha/reflection.grpc.pb.h>
#include <grpc/support/log.h>
#include <grpcpp/grpcpp.h>

#include <atomic>
#include <set>
#include <thread>

#include "core/base/error.h"
#include "launcher/rpc/channel.h"
#include "launcher/rpc/wire.h"

namespace shardwright::internal {
namespace {

using namespace std::chrono_literals;
using google::protobuf::FileDescriptor;
namespace health = grpc::health::v1;
namespace reflection = grpc::reflection::v1alpha;

// gRPC's own health and reflection services answer anyone, so these stand in for them.
class Health final : public health::Health::Service {
 public:
  Health(std::string token, std::string service)
      : token_(std::move(token)), service_(std::move(service)) {}

  grpc::Status Check(grpc::ServerContext* context, const health::HealthCheckRequest* request,
                     health::HealthCheckResponse* response) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    if (!serves(*request)) return {grpc::StatusCode::NOT_FOUND, "there is no such service"};
    response->set_status(health::HealthCheckResponse::SERVING);
    return grpc::Status::OK;
  }

  grpc::Status Watch(grpc::ServerContext* context, const health::HealthCheckRequest* request,
                     grpc::ServerWriter<health::HealthCheckResponse>* writer) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    health::HealthCheckResponse response;
    response.set_status(serves(*request) ? health::HealthCheckResponse::SERVING
                                         : health::HealthCheckResponse::SERVICE_UNKNOWN);
    writer->Write(response);
    while (!context->IsCancelled()) std::this_thread::sleep_for(100ms);
    return grpc::Status::OK;
  }

 private:
  bool serves(const health::HealthCheckRequest& request) const {
    return request.service().empty() || request.service() == service_;
  }

  std::string token_;
  std::string service_;
};

class Reflection final : public reflection::ServerReflection::Service {
 public:
  using Request = reflection::ServerReflectionRequest;
  using Response = reflection::ServerReflectionResponse;

  Reflection(std::string token, std::string service)
      : token_(std::move(token)), service_(std::move(service)) {}

  grpc::Status ServerReflectionInfo(grpc::ServerContext* context,
                                    grpc::ServerReaderWriter<Response, Request>* stream) override {
    if (auto refusal = check_token(*context, token_); !refusal.ok()) return refusal;
    for (Request request; stream->Read(&request);) stream->Write(answer(request));
    return grpc::Status::OK;
  }

 private:
  Response answer(const Request& request) const {
    Response response;
    *response.mutable_original_request() = request;
    const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
    const FileDescriptor* file =
        request.has_file_by_filename()
            ? pool.FindFileByName(request.file_by_filename())
            : pool.FindFileContainingSymbol(request.file_containing_symbol());
    if (request.has_list_services()) {
      for (const char* name : {service_.c_str(), health::Health::service_full_name(),
                               reflection::ServerReflection::service_full_name()}) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
    } else if (request.has_all_extension_numbers_of_type()) {
      response.mutable_all_extension_numbers_response()->set_base_type_name(
          request.all_extension_numbers_of_type());
    } else if (file != nullptr) {
      add_with_imports(*file, *response.mutable_file_descriptor_response());
    } else {
      response.mutable_error_response()->set_error_code(grpc::StatusCode::NOT_FOUND);
      response.mutable_error_response()->set_error_message("there is no such file or symbol");
    }
    return response;
  }

  static void add_with_imports(const FileDescriptor& first,
                               reflection::FileDescriptorResponse& response) {
    std::vector<const FileDescriptor*> files = {&first};
    std::set<const FileDescriptor*> seen = {&first};
    for (size_t i = 0; i < files.size(); ++i) {
      google::protobuf::FileDescriptorProto stored;
      files[i]->CopyTo(&stored);
      response.add_file_descriptor_proto(stored.SerializeAsString());
      for (int d = 0; d < files[i]->dependency_count(); ++d) {
        if (seen.insert(files[i]->dependency(d)).second) files.push_back(files[i]->dependency(d));
      }
    }
  }

  std::string token_;
  std::string service_;
};

std::shared_ptr<grpc::ServerCredentials> credentials_of(const Endpoint& endpoint) {
  if (endpoint.key.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({endpoint.key, endpoint.certificate});
  return grpc::SslServerCredentials(options);
}

}  // namespace

grpc::Status check_token(const grpc::ServerContext& context, const std::string& token) {
  const auto found = context.client_metadata().find(kAuthorizationKey);
  if (found != context.client_metadata().end() &&
      is_authorized({found->second.data(), found->second.size()}, token)) {
    return grpc::Status::OK;
  }
  return {grpc::StatusCode::UNAUTHENTICATED, "this call needs the job's token"};
}

struct Server::State {
  State(const std::string& token, const std::string& service)
      : health(token, service), reflection(token, service) {}

  Health health;
  Reflection reflection;
  int port = 0;
  std::atomic<bool> lingers = false;
  std::unique_ptr<grpc::Server> server;
};

Server::Server(const Endpoint& endpoint, grpc::Service& service, const std::string& service_name,
               Seconds patience)
    : state_(std::make_unique<State>(endpoint.token, service_name)) {
  claim_grpc();
  grpc::ServerBuilder builder;
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0)
      .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0)
      .AddListeningPort(endpoint.address, credentials_of(endpoint), &state_->port)
      .RegisterService(&service)
      .RegisterService(&state_->health)
      .RegisterService(&state_->reflection);
  for (const auto& [name, value] : keepalive_settings(patience))
    builder.AddChannelArgument(name, value);
  // gRPC would print its own account of a port that is taken, beside the error below.
  gpr_set_log_function([](gpr_log_func_args* /*entry*/) {});
  state_->server = builder.BuildAndStart();
  gpr_set_log_function(nullptr);
  if (!state_->server) refuse_address(endpoint.address);
}

Server::~Server() {
  state_->server->Shutdown(std::chrono::system_clock::now() + (state_->lingers ? 500ms : 0ms));
}

int Server::port() const { return state_->port; }
void Server::linger() { state_->lingers = true; }

}  // namespace shardwright::internal
