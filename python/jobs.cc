// Jobs, and the data that their workers read.
#include <unistd.h>

#include "core/op/op.h"
#include "launcher/job/job.h"
#include "models/hf/export.h"
#include "parallel/planned.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

struct BoundDataset {
  data::Dataset dataset;
};

// A job of the process that launched it. A forked child must leave its parent's workers alone.
class OwnJob {
 public:
  explicit OwnJob(Job job) : job_(std::make_unique<Job>(std::move(job))) {}
  OwnJob(OwnJob&&) = default;
  ~OwnJob() {
    if (!is_ours()) std::ignore = job_.release();
  }

  bool is_ours() const { return getpid() == owner_; }

  Job& job() const {
    if (!is_ours()) throw Error("a job can be used only by the process that launched it");
    return *job_;
  }

 private:
  std::unique_ptr<Job> job_;
  pid_t owner_ = getpid();
};

// A member function of Job as a method that runs without the GIL.
template <typename... Args, typename Member>
auto released(Member member) {
  return [member](const OwnJob& self, const Args&... args) {
    const auto work = [&] { return std::invoke(member, self.job(), args...); };
    if constexpr (std::is_void_v<decltype(work())>) {
      run_without_gil(work);
    } else {
      return without_gil(work);
    }
  };
}

using Figures = std::tuple<double, double, double, int64_t, std::vector<Array>>;

Figures figures_of(StepResult result) {
  return {result.loss, result.grad_norm, result.lr, result.step, std::move(result.fetched)};
}

Figures step(Job& job, const Arrays& feeds, std::optional<double> lr,
             const std::vector<Tensor>& fetch) {
  return figures_of(job.step(feeds, {.lr = lr, .fetch = fetch}));
}

// Either function may be None. See Job::fit for how the two differ.
void fit(Job& job, const BoundDataset& data, int64_t steps, const nb::object& report,
         const nb::object& watch) {
  const auto calling = [](const nb::object& function) -> std::function<void(const StepResult&)> {
    if (function.is_none()) return {};
    return [&function](const StepResult& result) {
      const nb::gil_scoped_acquire acquire;
      function(figures_of(result));
    };
  };
  job.fit(data.dataset, steps, calling(report), calling(watch));
}

std::string export_job(Job& job, const Plan& plan, const std::string& folder,
                       const std::optional<ElementType>& type, const std::string& tokenizer,
                       bool adapter) {
  const internal::Ir& graph = *internal::PlanAccess::get(plan).graph;
  std::vector<std::string> names;
  for (const auto& [name, value] : graph.sources) {
    if (internal::is_parameter(graph.producer(value))) names.push_back(name);
  }
  return internal::hf::export_model(
      job.provenance(), names, [&](const std::string& name) { return job.parameter(name); }, folder,
      {.dtype = type ? std::optional(type->dtype) : std::nullopt,
       .tokenizer = tokenizer,
       .adapter = adapter});
}

OwnJob launch_job(const Plan& plan, const std::string& log_directory, const RunSettings& run) {
  LaunchOptions options{.log_directory = log_directory, .poll = poll_signals, .run = run};
  options.with_graph = [](const std::function<void()>& work) {
    const nb::gil_scoped_acquire acquire;
    work();
  };
  return OwnJob(without_gil([&] { return launch(plan, options); }));
}

void bind_run_settings(nb::module_& module) {
  nb::class_<RunSettings> settings(module, "RunSettings");
  const auto bind_path = [&](const char* name, std::filesystem::path RunSettings::*field) {
    settings.def_prop_rw(
        name, [=](const RunSettings& self) { return (self.*field).string(); },
        [=](RunSettings& self, const std::string& path) { self.*field = path; });
  };
  bind_path("out", &RunSettings::out);
  bind_path("init_from", &RunSettings::init_from);
  bind_path("hostfile", &RunSettings::hostfile);
  settings.def(nb::init<>())
      .def_rw("resume", &RunSettings::resume)
      .def_rw("save_every", &RunSettings::save_every)
      .def_rw("save_minutes", &RunSettings::save_minutes)
      .def_rw("keep_last", &RunSettings::keep_last)
      .def_rw("skip_bad_steps", &RunSettings::skip_bad_steps)
      .def_rw("restarts", &RunSettings::restarts)
      .def_rw("min_devices", &RunSettings::min_devices)
      .def_rw("stop_status", &RunSettings::stop_status)
      .def_rw("local", &RunSettings::local)
      .def_rw("address", &RunSettings::address)
      .def_rw("port", &RunSettings::port)
      .def_rw("metrics_port", &RunSettings::metrics_port)
      .def_rw("tls", &RunSettings::tls)
      .def_rw("hang_timeout", &RunSettings::hang_timeout)
      .def_rw("start_timeout", &RunSettings::start_timeout);
  nb::enum_<Ending>(module, "Ending")
      .value("DONE", Ending::kDone)
      .value("INTERRUPTED", Ending::kInterrupted)
      .value("FAILED", Ending::kFailed);
}

void bind_datasets(nb::module_& module) {
  nb::class_<BoundDataset> dataset(module, "Dataset");
  module.def("tokens", [](const std::vector<std::string>& paths, uint64_t seed,
                          const std::string& too_long, const std::string& dtype) {
    return BoundDataset{data::Tokens{{paths.begin(), paths.end()}, seed, too_long, dtype}};
  });
  module.def("array_files",
             [](const std::map<std::string, std::string>& files, uint64_t seed, bool shuffle) {
               return BoundDataset{data::ArrayFiles{{files.begin(), files.end()}, seed, shuffle}};
             });
}

}  // namespace

void bind_jobs(nb::module_& module) {
  using Tensors = std::vector<Tensor>;
  bind_run_settings(module);
  bind_datasets(module);
  nb::class_<OwnJob>(module, "Job")
      .def_prop_ro("is_ours", &OwnJob::is_ours)
      .def("step", released<Arrays, std::optional<double>, Tensors>(step))
      .def("fit", released<BoundDataset, int64_t, nb::object, nb::object>(fit), nb::arg("data"),
           nb::arg("steps"), nb::arg("report").none(), nb::arg("watch").none())
      .def("evaluate", released<Arrays, Tensors>(&Job::evaluate))
      .def("predict", released<Arrays, Tensors>(&Job::predict))
      .def("gradients", released<Arrays>(&Job::gradients))
      .def("parameters", released<>(&Job::parameters))
      .def("parameter", released<std::string>(&Job::parameter))
      .def("set_parameters", released<Arrays>(&Job::set_parameters))
      .def("save", released<std::string>(&Job::save))
      .def("export",
           released<Plan, std::string, std::optional<ElementType>, std::string, bool>(export_job))
      .def("checkpoint", released<>([](Job& job) { return job.checkpoint().string(); }))
      .def("load", released<std::string>(&Job::load))
      .def("load_parameters", released<std::string>(&Job::load_parameters))
      .def("steps_done", released<>(&Job::steps_done))
      .def("worker_pids", released<>(&Job::worker_pids))
      .def("closed", released<>(&Job::closed))
      .def("close", released<Ending, std::string>(&Job::close));
  module.def("launch", launch_job);
}

}  // namespace shardwright::python
