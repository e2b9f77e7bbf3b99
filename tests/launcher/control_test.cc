// The coordinator's port: who may use it, and what workers accept through it.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <grpcpp/grpcpp.h>

#include <csignal>
#include <future>
#include <set>

#include "core/graph/graph.h"
#include "core/ops/ops.h"
#include "launcher/job/coordinator.h"
#include "launcher/rpc/client_stream.h"
#include "launcher/rpc/wire.h"
#include "launcher/start/launcher.h"
#include "parallel/planned.h"
#include "proto/worker.grpc.pb.h"
#include "tests/launcher/command.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using testing::Not;
using ::testing::ThrowsMessage;

Endpoint endpoint_of(const Training& run) {
  const Json job = Json::parse(file_contents(run.out() / "job.json"));
  return {job.at("address"), job.at("token")};
}

// The status codes of Work and GetStatus, called with this token, or with none. tests/cluster tries
// every RPC that reflection lists.
std::vector<grpc::StatusCode> call_each_rpc(const std::string& address,
                                            const std::optional<std::string>& token) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub = rpc::Coordinator::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  std::array<grpc::ClientContext, 2> contexts;
  for (grpc::ClientContext& context : contexts) {
    if (token) context.AddMetadata("authorization", "Bearer " + *token);
  }
  rpc::Status status;
  const auto work = stub->Work(contexts.data());
  work->WritesDone();
  return {work->Finish().error_code(), stub->GetStatus(&contexts[1], {}, &status).error_code()};
}

// The addresses on which a process listens, in the kernel's hexadecimal and without their ports.
std::vector<std::string> listening_addresses(pid_t process) {
  const fs::path folder = "/proc/" + std::to_string(process);
  std::set<std::string> files;
  std::error_code closed;
  for (const auto& entry : fs::directory_iterator(folder / "fd")) {
    files.insert(fs::read_symlink(entry, closed));
  }
  std::vector<std::string> addresses;
  for (const char* table : {"net/tcp", "net/tcp6"}) {
    std::ifstream rows(folder / table);
    for (std::string row; std::getline(rows, row);) {
      std::istringstream stream(row);
      const Words fields(std::istream_iterator<std::string>(stream), {});
      if (fields[3] == "0A" && files.contains("socket:[" + fields[9] + "]")) {
        addresses.push_back(fields[1].substr(0, fields[1].find(':')));
      }
    }
  }
  return addresses;
}

TEST(ControlPort, RefusesATokenThatIsNearlyRight) {
  Training run(Variables{{"--devices", "2"}, {"--steps", "1000000"}});
  const Endpoint endpoint = endpoint_of(run.wait_for_step(1));
  std::string near_miss = endpoint.token;
  near_miss.back() ^= 1;
  for (const auto& token : std::vector<std::optional<std::string>>{
           std::nullopt, "", near_miss, endpoint.token.substr(0, 8), endpoint.token + "0"}) {
    EXPECT_THAT(call_each_rpc(endpoint.address, token),
                testing::Each(grpc::StatusCode::UNAUTHENTICATED));
  }
  EXPECT_THAT(call_each_rpc(endpoint.address, endpoint.token),
              testing::ElementsAre(grpc::StatusCode::FAILED_PRECONDITION, grpc::StatusCode::OK));
  run.wait_for_step(run.metrics().size() + 3);
}

TEST(ControlPort, IsOnLoopbackAndItsTokenIsPrivate) {
  Training run(Variables{{"--devices", "2"}, {"--steps", "1000000"}});
  const std::string token = endpoint_of(run.wait_for_step(1)).token;
  ASSERT_EQ(token.size(), 32);
  EXPECT_THAT(listening_addresses(run.process().pid()),
              testing::ElementsAre(testing::EndsWith("0100007F")));
  const Json status = run.status();
  for (const Json& worker : status.at("workers")) {
    EXPECT_THAT(listening_addresses(worker.at("pid")),
                testing::ElementsAre(testing::EndsWith("0100007F")));
  }
  for (const pid_t process : descendants_of(run.process().pid())) {
    EXPECT_THAT(file_contents(fmt::format("/proc/{}/cmdline", process)), Not(HasSubstr(token)));
  }

  kill(run.process().pid(), SIGTERM);
  EXPECT_THAT(run.process().wait().output, Not(HasSubstr(token)));
  EXPECT_EQ(fs::status(run.out() / "job.json").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  for (const auto& entry : fs::recursive_directory_iterator(run.out())) {
    if (!entry.is_regular_file() || entry.path().filename() == "job.json") continue;
    EXPECT_EQ(file_contents(entry).find(token), std::string::npos) << entry;
  }
}

TEST(ControlPort, IgnoresProxies) {
  const CoordinatorServer unrelated({});  // A port that is ours, and is no proxy.
  const std::string proxy = "http://" + unrelated.endpoint().address;
  Training run({{"--steps", "1"}},
               {{"grpc_proxy", proxy}, {"http_proxy", proxy}, {"no_grpc_proxy", "example.org"}});
  EXPECT_EQ(run.finish().metrics().size(), 1);
}

TEST(SharedPorts, FourJobsAtOnceEachHaveTheirOwnResult) {
  std::vector<std::unique_ptr<Training>> runs;
  for (const char* seed : {"1", "2", "1", "2"}) {
    runs.push_back(std::make_unique<Training>(
        Variables{{"--devices", "2"}, {"--steps", "3"}, {"--seed", seed}}));
  }
  std::vector<double> losses;
  losses.reserve(runs.size());
  for (const auto& run : runs) losses.push_back(run->finish().metrics().at(2).at("loss"));
  EXPECT_THAT(losses, testing::ElementsAre(losses[2], losses[3], Not(losses[1]), Not(losses[0])));
}

TEST(SharedPorts, TheSecondJobOnAPortFailsAndLeavesNoRun) {
  Training first(Variables{{"--steps", "1000000"}});
  const std::string address = endpoint_of(first.wait_for_step(1)).address;
  Training second({{"--port", address.substr(address.find(':') + 1)}});
  const Outcome outcome = second.process().wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(outcome.output, "shardwright: error: cannot listen on " + address +
                                ": the port is in use or reserved\n");
  EXPECT_FALSE(fs::exists(second.out()));
  first.wait_for_step(first.metrics().size() + 3);
}

TEST(DisagreeingRanks, AWorkerOfAnotherVersionIsRefused) {
  CoordinatorServer coordinator_server({});
  const std::shared_ptr<WorkerGroup> worker_group =
      coordinator_server.new_worker_group({.ranks = 2});
  WorkerStream worker(coordinator_server.endpoint());
  rpc::Report report;
  report.mutable_hello()->set_version("0.0.9");
  report.mutable_hello()->set_rank(1);
  worker.send(report);
  EXPECT_THAT(
      [&] { worker_group->wait_for_workers(); },
      ThrowsMessage<Error>(AllOf(HasSubstr("rank 1"), HasSubstr("0.0.9"), HasSubstr(version()))));
  EXPECT_FALSE(worker.receive().has_value());
}

TEST(Joining, AWorkerWhoseFirstConnectionFailsTriesAgain) {
  const Endpoint endpoint = CoordinatorServer({}).endpoint();  // Nobody listens there now.
  std::future<std::unique_ptr<WorkerStream>> connecting =
      std::async(std::launch::async, [&] { return std::make_unique<WorkerStream>(endpoint); });
  EXPECT_EQ(connecting.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  CoordinatorServer coordinator_server(
      {.port = std::stoi(endpoint.address.substr(endpoint.address.rfind(':') + 1)),
       .token = endpoint.token});
  const std::shared_ptr<WorkerGroup> worker_group =
      coordinator_server.new_worker_group({.ranks = 1});
  const std::unique_ptr<WorkerStream> worker = connecting.get();
  rpc::Report report;
  report.mutable_hello()->set_version(version());
  report.mutable_hello()->set_host("late");
  worker->send(report);
  EXPECT_EQ(worker_group->wait_for_workers().at(0).host, "late");
}

TEST(DisagreeingRanks, ATaskOfAnotherLaunchOrVersionIsRefused) {
  CoordinatorServer coordinator_server({.tasks = 2, .launch = "ours"});
  const auto refusal = [&](const std::string& launch, const std::string& its_version) {
    TaskStream task(coordinator_server.endpoint());
    rpc::TaskReport report;
    report.mutable_hello()->set_launch(launch);
    report.mutable_hello()->set_version(its_version);
    report.mutable_hello()->set_task(1);
    task.send(report);
    return task.receive() ? "it was admitted" : task.finish().why;
  };
  EXPECT_THAT(refusal("theirs", version()), HasSubstr("another job"));
  EXPECT_NO_THROW(coordinator_server.throw_if_failed());
  EXPECT_THAT(refusal("ours", "0.0.9"), HasSubstr("0.0.9"));
  EXPECT_THAT([&] { coordinator_server.throw_if_failed(); },
              ThrowsMessage<Error>(HasSubstr("task 1")));
}

// Two stages of one rank each, with two tensors going from the first to the second.
PlanData two_stages() {
  const Graph graph;
  const Tensor x = graph.input("x", {4, 8});
  const auto layer = [&](const Tensor& input, const std::string& name, int stage) {
    return ops::MatMul().set_stage(stage)(input, graph.parameter(name, {8, 8}, init::normal(1)));
  };
  const Tensor sum = layer(layer(x, "a", 0), "b", 1) + layer(layer(x, "c", 0), "d", 1);
  return *PlanAccess::get(plan(sum.mean(), {.optimizer = optim::SGD(), .devices = 2})).data;
}

// The instructions that start the second stage's receives in its forward pass.
std::vector<Instruction*> receives(PlanData& plan) {
  Program& program = plan.stages[1].programs[0];
  std::vector<Instruction*> starts;
  for (Task& task : program.tasks) {
    for (Instruction& instruction : task.instructions) {
      if (task.phase == Phase::kForward && instruction.kind == Instruction::Kind::kStart) {
        starts.push_back(&instruction);
      }
    }
  }
  return starts;
}

void start_workers_on(const PlanData& plan) {
  Launcher launcher({program()}, {}, {}, {});
  const Coordinator coordinator(launcher.start(2, plan.device, {}),
                                std::make_shared<PlanData>(plan));
}

TEST(ControlPort, CarriesAPlanAboveTheMessageLimit) {
  PlanData plan = two_stages();
  plan.transfers.at(0).name = std::string(5 << 20, 'x');
  EXPECT_NO_THROW(start_workers_on(plan));
}

TEST(DisagreeingRanks, WorkersRefuseAChangedPlanBeforeStepOne) {
  const auto received = [](PlanData& plan) -> View& {
    return plan.stages[1].programs[0].calls[receives(plan).at(0)->call].outputs.at(0);
  };
  const std::map<std::string, std::function<void(PlanData&)>> changes = {
      {"count", [&](PlanData& plan) { --received(plan).shape[0]; }},
      {"type", [&](PlanData& plan) { received(plan).dtype = DType::kInt32; }},
      {"order", [](PlanData& plan) { std::swap(*receives(plan).at(0), *receives(plan).at(1)); }},
  };
  start_workers_on(two_stages());
  for (const auto& [what, change] : changes) {
    SCOPED_TRACE(what);
    PlanData changed = two_stages();
    change(changed);
    std::string verdict = "the plan check finds nothing";
    try {
      check_plan(changed);
    } catch (const PlanError& error) {
      verdict = error.what();
    }
    EXPECT_THAT([&] { start_workers_on(changed); },
                ThrowsMessage<Error>(HasSubstr(") failed: " + verdict)));
  }
}

}  // namespace
}  // namespace shardwright::internal
