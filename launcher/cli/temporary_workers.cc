#include "launcher/cli/temporary_workers.h"

#include <csignal>

#include "core/io/files.h"
#include "kernels/devices.h"
#include "kernels/host_gpus.h"
#include "launcher/os/signals.h"

namespace shardwright::internal {
namespace {

namespace fs = std::filesystem;

// The folder through which other hosts find the coordinator.
class SharedFolder {
 public:
  SharedFolder(fs::path path, const JobFile& job) : path_(std::move(path)) {
    std::error_code error;
    fs::create_directory(path_, error);
    if (error) refuse_file(path_.parent_path(), "cannot be written in: " + error.message());
    write_job_file(path_, job);
  }
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

 private:
  fs::path path_;
};

}  // namespace

int with_temporary_workers(const JobFlags& flags, RunSettings settings, const std::string& what,
                           const std::function<int(const TemporaryWorkers&)>& work) {
  LaunchEnvironment environment = find_environment(settings, running_executable());
  const DeviceChoice device = flags.device ? DeviceChoice(*flags.device) : choose_device();
  const bool cuda = device == DeviceKind::kCuda;
  const int usual = !environment.is_local() ? environment.size()
                    : cuda                  ? std::max(cuda_device_count(), 1)
                                            : 2;
  const int ranks = flags.devices > 0 ? flags.devices : usual;
  check_environment(environment, ranks, device);
  if (!environment.hosts.empty()) environment.hosts = place_ranks(environment.hosts, ranks);
  settings.out =
      fs::absolute(settings.out / (".shardwright-" + what + "-" +
                                   (environment.task ? environment.task->launch : random_name())));
  if (environment.task && environment.task->number > 0)
    return serve_task(task_options(environment, settings));

  std::optional<SharedFolder> folder;
  Launcher launcher(environment, settings, {}, {});
  const SignalWatch signals({SIGINT, SIGTERM, SIGHUP}, [&](int signal, pid_t /*sender*/) {
    launcher.coordinator_server().fail(signal_name(signal) + " ended the " + what);
  });
  if (!environment.is_local()) folder.emplace(settings.out, launcher.job_file());
  const int status = work(
      {launcher, settings.out, device, ranks, environment.is_local(), !environment.hosts.empty()});
  launcher.set_exit_status(status);
  return status;
}

}  // namespace shardwright::internal
