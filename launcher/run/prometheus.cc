#include "launcher/run/prometheus.h"

#include <fmt/format.h>
#include <httplib.h>
#include <openssl/pem.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <nlohmann/json.hpp>
#include <thread>

#include "launcher/rpc/network.h"
#include "launcher/rpc/wire.h"

namespace shardwright::internal {
namespace {

using StatusJson = nlohmann::json;
using Labels = std::vector<prometheus::ClientMetric::Label>;

struct Figure {
  const char* name;
  const char* field;  // A JSON pointer.
  const char* help;
  double scale = 1;
};

constexpr std::array<Figure, 9> kJobFigures = {{
    {"step", "/step", "The last step done."},
    {"final_step", "/steps", "The step at which the run ends."},
    {"checkpoint_step", "/checkpoint_step", "The step of the newest checkpoint."},
    {"restarts_total", "/restarts", "Restarts by this coordinator."},
    {"loss", "/metrics/loss", "The loss of the last step."},
    {"grad_norm", "/metrics/grad_norm", "The gradient norm, before clipping."},
    {"learning_rate", "/metrics/lr", "The learning rate of the last step."},
    {"step_seconds", "/metrics/step_ms", "The length of the last step.", 1e-3},
    {"tokens_per_second", "/metrics/tokens_per_s", "The rate of the last step."},
}};

constexpr std::array<Figure, 8> kWorkerFigures = {{
    {"worker_compute_seconds", "/compute_ms", "Computing, in the last step.", 1e-3},
    {"worker_comm_wait_seconds", "/comm_wait_ms", "Waiting for others, in the last step.", 1e-3},
    {"worker_data_wait_seconds", "/data_wait_ms", "Reading data, in the last step.", 1e-3},
    {"worker_sent_bytes", "/bytes_sent", "Sent in the last step."},
    {"worker_resident_bytes", "/resident_bytes", "Host memory held."},
    {"worker_arena_bytes", "/planned/arena_bytes", "Device memory planned."},
    {"worker_silent_seconds", "/silent_seconds", "Since its last heartbeat."},
    {"worker_straggler", "/straggler", "1 for the rank that holds the others up."},
}};

prometheus::MetricFamily family_of(const Figure& figure) {
  const bool counts = std::string_view(figure.name).ends_with("_total");
  return {fmt::format("shardwright_{}", figure.name), figure.help,
          counts ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge};
}

void add_sample(prometheus::MetricFamily& family, const Figure& figure, const StatusJson& object,
                Labels labels) {
  const StatusJson::json_pointer field(figure.field);
  if (!object.contains(field) || !object[field].is_number()) return;
  prometheus::ClientMetric& sample = family.metric.emplace_back();
  sample.label = std::move(labels);
  sample.gauge.value = sample.counter.value = object[field].get<double>() * figure.scale;
}

std::string metrics_text(StatusJson status) {
  const Figure info = {"info", "", "The job and its state."};
  std::vector<prometheus::MetricFamily> families = {family_of(info)};
  add_sample(
      families[0], info, 1,
      {{"job_description", status["job"]}, {"state", status["state"]}, {"version", version()}});
  for (const Figure& figure : kJobFigures)
    add_sample(families.emplace_back(family_of(figure)), figure, status, {});
  for (StatusJson& worker : status["workers"])
    worker["straggler"] = worker["rank"] == status["straggler"] ? 1 : 0;
  for (const Figure& figure : kWorkerFigures) {
    families.push_back(family_of(figure));
    for (const StatusJson& worker : status["workers"]) {
      add_sample(families.back(), figure, worker,
                 {{"rank", worker["rank"].dump()},
                  {"host", worker["host"]},
                  {"stage", worker["stage"].dump()}});
    }
  }
  return prometheus::TextSerializer().Serialize(families);
}

std::unique_ptr<httplib::Server> make_server(const Endpoint& job) {
  if (job.key.empty()) return std::make_unique<httplib::Server>();
  const std::string pem = job.certificate + job.key;
  const std::unique_ptr<BIO, decltype(&BIO_free)> text(BIO_new_mem_buf(pem.c_str(), -1), BIO_free);
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(
      PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr), X509_free);
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(text.get(), nullptr, nullptr, nullptr), EVP_PKEY_free);
  return std::make_unique<httplib::SSLServer>(certificate.get(), key.get());
}

}  // namespace

struct MetricsServer::State {
  std::unique_ptr<httplib::Server> server;
  std::string url;
  std::jthread listener;
};

MetricsServer::MetricsServer(const Endpoint& job, const std::string& host, int port,
                             std::function<std::string()> status)
    : state_(std::make_unique<State>(State{make_server(job)})) {
  httplib::Server& server = *state_->server;
  // httplib's default socket options would let two jobs share the port.
  server.set_socket_options([](int file) {
    const int yes = 1;
    setsockopt(file, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  });
  server.set_keep_alive_max_count(1).set_keep_alive_timeout(1).set_read_timeout(1);
  server.set_pre_routing_handler([token = job.token, status = std::move(status)](
                                     const httplib::Request& request, httplib::Response& response) {
    if (!is_authorized(request.get_header_value("Authorization"), token)) {
      response.status = 401;
      response.set_header("WWW-Authenticate", "Bearer");
      response.set_content("this call needs the job's token\n", "text/plain");
    } else if (request.path == "/metrics") {
      response.status = 200;
      response.set_content(metrics_text(StatusJson::parse(status())), "text/plain; version=0.0.4");
    } else {
      response.status = 404;
    }
    return httplib::Server::HandlerResponse::Handled;
  });
  const std::string bare = host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
  const int bound = port == 0                         ? server.bind_to_any_port(bare)
                    : server.bind_to_port(bare, port) ? port
                                                      : -1;
  if (bound < 0) refuse_address(fmt::format("{}:{}", host, port));
  state_->url = fmt::format("http{}://{}:{}/metrics", job.key.empty() ? "" : "s",
                            without_port(job.address), bound);
  state_->listener = std::jthread([&server] { server.listen_after_bind(); });
  // Wait until the server is running, since until then `stop` does nothing.
  while (!server.is_running()) std::this_thread::yield();
}

MetricsServer::~MetricsServer() { state_->server->stop(); }

const std::string& MetricsServer::url() const { return state_->url; }

}  // namespace shardwright::internal
