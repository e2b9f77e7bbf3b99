#include "launcher/start/pmix.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <pmix.h>
#include <pmix_server.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <thread>
#include <vector>

#include "core/base/error.h"

namespace shardwright::internal {
namespace {

constexpr const char* kNamespace = "shardwright";

PmixOptions served;  // PMIx gives its callbacks no context.

void check(pmix_status_t status) {
  if (status != PMIX_SUCCESS && status != PMIX_OPERATION_SUCCEEDED)
    throw Error(fmt::format("PMIx failed: {}", PMIx_Error_string(status)));
}

struct Facts {
  void add(const char* key, const void* value, pmix_data_type_t type) {
    check(PMIx_Info_load(&list.emplace_back(), key, value, type));
  }
  void add(const char* key, uint32_t value) { add(key, &value, PMIX_UINT32); }
  void add(const char* key, const std::string& value) { add(key, value.c_str(), PMIX_STRING); }

  std::vector<pmix_info_t> list;
};

// Each task counts as a node, since only its own workers' local data reaches this server.
std::string node_name(int task) { return fmt::format("task{}", task); }

int ranks_of(int task) {
  return std::min(served.ranks_per_task, served.ranks - task * served.ranks_per_task);
}

pmix_status_t fence(const pmix_proc_t* /*members*/, size_t /*member_count*/,
                    const pmix_info_t* /*info*/, size_t /*info_count*/, char* data, size_t size,
                    pmix_modex_cbfunc_t done, void* context) {
  static int rounds = 0;
  std::thread([round = rounds++, ours = std::string(data, data + size), done, context] {
    try {
      auto* all = new std::string(served.gather(round, ours));
      done(
          PMIX_SUCCESS, all->data(), all->size(), context,
          [](void* text) { delete static_cast<std::string*>(text); }, all);
    } catch (const Error& error) {
      std::cerr << "the other tasks did not answer: " << error.what() << '\n';
      done(PMIX_ERR_UNREACH, nullptr, 0, context, nullptr, nullptr);
    }
  }).detach();
  return PMIX_SUCCESS;
}

void register_job() {
  std::vector<std::string> nodes;
  std::vector<std::string> ranks;
  for (int task = 0; task < served.tasks(); ++task) {
    nodes.push_back(node_name(task));
    std::string& list = ranks.emplace_back();
    for (int worker = 0; worker < ranks_of(task); ++worker)
      list += fmt::format("{}{}", worker == 0 ? "" : ",", task * served.ranks_per_task + worker);
  }
  char* node_map = nullptr;
  char* rank_map = nullptr;
  check(PMIx_generate_regex(fmt::to_string(fmt::join(nodes, ",")).c_str(), &node_map));
  check(PMIx_generate_ppn(fmt::to_string(fmt::join(ranks, ";")).c_str(), &rank_map));

  Facts job;
  for (const char* key : {PMIX_UNIV_SIZE, PMIX_JOB_SIZE, PMIX_MAX_PROCS})
    job.add(key, served.ranks);
  job.add(PMIX_LOCAL_SIZE, ranks_of(served.task));
  job.add(PMIX_APPNUM, 0);
  for (const char* key : {PMIX_TMPDIR, PMIX_NSDIR}) job.add(key, served.scratch);
  job.add(PMIX_NODE_MAP, node_map, PMIX_REGEX);
  job.add(PMIX_PROC_MAP, rank_map, PMIX_REGEX);
  pmix_nspace_t name = {};
  std::strcpy(name, kNamespace);
  check(PMIx_server_register_nspace(name, ranks_of(served.task), job.list.data(), job.list.size(),
                                    nullptr, nullptr));
}

}  // namespace

void start_pmix(const PmixOptions& options) {
  served = options;
  setenv("PMIX_MCA_gds", "hash", 1);  // PMIx's other stores keep files in shared memory.
  static pmix_server_module_t callbacks = {.fence_nb = fence};
  Facts server;
  server.add(PMIX_SERVER_TMPDIR, served.scratch);
  server.add(PMIX_HOSTNAME, node_name(served.task));
  check(PMIx_server_init(&callbacks, server.list.data(), server.list.size()));
  register_job();
}

std::map<std::string, std::string> pmix_environment(int rank) {
  pmix_proc_t process = {.rank = static_cast<pmix_rank_t>(rank)};
  std::strcpy(process.nspace, kNamespace);
  check(PMIx_server_register_client(&process, geteuid(), getegid(), nullptr, nullptr, nullptr));
  char** entries = nullptr;
  check(PMIx_server_setup_fork(&process, &entries));
  // These variables make Open MPI 4 use PMIx. It would otherwise treat a launcher that it does not
  // know as no launcher.
  std::map<std::string, std::string> environment = {
      {"OMPI_MCA_ess", "pmi"},
      {"OMPI_MCA_schizo", "ompi"},
      {"OMPI_MCA_mpi_yield_when_idle", "1"},
      {"OMPI_MCA_btl_vader_backing_directory", served.scratch}};
  // One task needs only shared memory. The TCP transport would listen on every address, whichever
  // interfaces it was told to use.
  if (served.tasks() == 1)
    environment.insert({{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "self,vader"}});
  for (; *entries != nullptr; ++entries) {
    const char* equals = std::strchr(*entries, '=');
    environment[std::string(*entries, equals - *entries)] = equals + 1;
  }
  return environment;
}

}  // namespace shardwright::internal
