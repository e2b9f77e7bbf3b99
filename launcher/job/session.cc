#include "launcher/job/session.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>

#include "core/base/error.h"
#include "launcher/job/held_parameters.h"
#include "launcher/job/literals.h"
#include "launcher/job/predict.h"
#include "launcher/job/settings.h"
#include "launcher/job/tokenizer_check.h"
#include "launcher/run/resume.h"
#include "parallel/step/evaluation_plan.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/exec/plan_for_device.h"

namespace shardwright::internal {
namespace {

// Returns the outputs that can still be read after the update. An output that is just a parameter
// cannot, since it shares that parameter's memory, which the update overwrites.
std::set<int> fetchable_outputs(const Planned& planned) {
  std::set<std::string_view> overwritten;
  for (const Stage& stage : planned.data->stages) {
    const std::vector<int>& buffers = stage.programs.front().port_buffers;
    std::set<int> lasting;
    for (size_t p = 0; p < buffers.size(); ++p) {
      if (stage.ports[p].kind == PortKind::kParameter) lasting.insert(buffers[p]);
    }
    for (size_t p = 0; p < buffers.size(); ++p) {
      if (lasting.contains(buffers[p])) overwritten.insert(stage.ports[p].name);
    }
  }
  std::set<int> fetchable;
  for (size_t i = 0; i < planned.outputs.size(); ++i) {
    if (!overwritten.contains(output_name(i))) fetchable.insert(planned.outputs[i]);
  }
  return fetchable;
}

// Moves each array out at its last use.
std::vector<Array> in_order(const std::vector<int>& values, std::map<int, Array> arrays) {
  std::map<int, int> uses;
  for (int value : values) ++uses[value];
  std::vector<Array> ordered;
  for (int value : values) {
    Array& array = arrays.at(value);
    ordered.push_back(--uses[value] == 0 ? std::move(array) : Array(array));
  }
  return ordered;
}

TrainingJob training_job(const Plan& plan) {
  const auto describe = [](const Plan& each) {
    return fmt::format("a graph on {} {} device{}", each.devices(),
                       to_string(each.options().device), each.devices() == 1 ? "" : "s");
  };
  const auto [batch, seq] = batch_and_seq(*PlanAccess::get(plan).graph);
  return {
      .plan = with_every_parameter(plan),
      .plan_for = [=](int devices) { return with_every_parameter(plan_for_count(plan, devices)); },
      .describe = describe,
      .batch = batch,
      .seq = seq,
      .state = initial_state(plan)};
}

LaunchEnvironment environment_without_out(const Plan& plan, const LaunchOptions& options) {
  const RunSettings& settings = options.run;
  const bool asks_for_timed_saves =
      settings.save_minutes != 0 && settings.save_minutes != RunSettings().save_minutes;
  if (settings.resume || settings.save_every != 0 || asks_for_timed_saves ||
      settings.keep_last != 0 || settings.restarts != 0 || settings.min_devices != 0 ||
      !settings.hostfile.empty() || settings.metrics_port) {
    throw ValueError(
        "resume, save_every, save_minutes, keep_last, restarts, min_devices, hostfile and "
        "metrics_port need `out`, the folder of the run");
  }
  LaunchEnvironment environment = find_environment(settings, options.program);
  if (environment.task && environment.task->number == 0 && plan.devices() > 1) {
    warn(
        fmt::format("each of the {} tasks of {} is starting a job of its own. Give `out` for one "
                    "job over them all, or `local` if that is meant.",
                    environment.task->count, environment.task->scheduler));
  }
  environment.task.reset();
  return environment;
}

// Every task but the first stays here until the job ends, and then throws Exit.
LaunchEnvironment environment_for(const Plan& plan, const LaunchOptions& options) {
  const RunSettings& settings = options.run;
  if (!(settings.save_minutes >= 0))
    throw ValueError(fmt::format("save_minutes must be 0 or more, not {}", settings.save_minutes));
  LaunchEnvironment environment = settings.out.empty()
                                      ? environment_without_out(plan, options)
                                      : find_environment(settings, options.program);
  check_environment(environment, plan.devices(), plan.options().device);
  if (environment.task && environment.task->number > 0)
    throw Exit("this task's part in the job has ended",
               follow_run(environment, settings, options.poll));
  if (!settings.out.empty()) require_free(settings.out, settings.resume);
  return environment;
}

// A program that handles Ctrl-C itself, as Python does, passes it on through `poll`.
std::vector<int> stop_signals(const RunSettings& settings) {
  if (settings.out.empty()) return {};
  std::vector<int> signals = {SIGTERM, SIGUSR1};
  for (const int signal : {SIGINT, SIGHUP}) {
    struct sigaction action = {};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL)
      signals.push_back(signal);
  }
  return signals;
}

StepResult result_of(const StepReport& report) {
  return {.loss = report.loss, .grad_norm = report.grad_norm, .lr = report.lr, .step = report.step};
}

}  // namespace

Session::Session(const Plan& plan, const LaunchOptions& options)
    : outputs_(PlanAccess::get(plan).outputs),
      graph_lock_(options.with_graph),
      trainer_(environment_for(plan, options), options.run, stop_signals(options.run), options.poll,
               options.log_directory) {
  TrainingJob job = training_job(plan);
  resumed_ = check_resumable(options.run, job);
  // Until the script steps, a checkpoint is still of the data that the run was trained on.
  if (resumed_) job.state.data = resumed_->data;
  trainer_.begin(std::move(job), resumed_);
  try {
    trainer_.start();
  } catch (const std::exception& error) {
    trainer_.end(RunPhase::kFailed, error.what());
    throw;
  }
  adopt_workers();
}

void Session::adopt_workers() {
  fetchable_ = fetchable_outputs(planned());
  evaluations_.emplace(trainer_.plan(), trainer_.coordinator(), graph_lock_);
}

std::vector<int64_t> Session::worker_pids() {
  std::vector<int64_t> pids;
  for (const WorkerView& worker : trainer_.run().launcher().coordinator_server().views())
    pids.push_back(worker.info.pid);
  return pids;
}

void Session::end(Ending ending, const std::string& why) {
  // A worker may have been lost since the last call.
  if (const std::optional<std::string> lost = trainer_.failure())
    return trainer_.end(RunPhase::kFailed, ending == Ending::kFailed ? why : *lost);
  trainer_.end(ending == Ending::kDone          ? RunPhase::kDone
               : ending == Ending::kInterrupted ? RunPhase::kStopped
                                                : RunPhase::kFailed,
               why);
}

StepResult Session::step(const Arrays& feeds, const StepOptions& options) {
  require_optimizer("step");
  if (options.lr) lr::check(*options.lr);
  const std::vector<int> values = evaluations_->values_of(options.fetch);
  evaluations_->check_names(feeds);
  check_needed_feeds(planned(), feeds);
  std::vector<int> fetchable;
  std::vector<int> others;
  for (int value : values) (fetchable_.contains(value) ? fetchable : others).push_back(value);

  Values fetched;
  if (!others.empty()) run_evaluation_plan(others, feeds, /*training=*/true, fetched);
  resumed_.reset();
  data_ = nullptr;
  StepResult result = result_of(trainer_.step(feeds, options.lr));
  if (!fetchable.empty()) read(fetchable, planned(), 0, fetched);
  result.fetched = in_order(values, std::move(fetched));
  obey_requests();
  return result;
}

std::shared_ptr<const CheckedData> Session::check_data(const data::Dataset& dataset) {
  require_optimizer("fit");
  if (const auto* tokens = std::get_if<data::Tokens>(&dataset)) {
    const std::vector<std::string> paths(tokens->paths.begin(), tokens->paths.end());
    check_tokenizers(*planned().graph, paths);
    check_templates(*planned().graph, paths);
    if (has_documents(paths) && !planned().inputs.contains("positions")) {
      warn(
          "the graph has no input \"positions\", so each conversation takes a whole sample, and "
          "other documents attend to those before them. To pack them apart, make the model with "
          "packed=True.");
    }
  }
  const auto poll = [this] { trainer_.worker_group().poll(); };
  auto data = std::make_shared<const CheckedData>(check_dataset(planned(), dataset, poll));
  if (!data->omissions.empty()) warn(data->omissions);
  if (resumed_) {
    // A script may well go on to another dataset, but not to one that has changed under it.
    const DataDifference difference = compare_data(*resumed_, *data, poll);
    if (difference.kind == DataDifference::Kind::kChanged) refuse_other_data(difference);
    if (difference.kind == DataDifference::Kind::kOther)
      warn("the data has changed since the checkpoint: " + difference.why);
    resumed_.reset();
  }
  return data;
}

void Session::train(const std::shared_ptr<const CheckedData>& data, int64_t steps,
                    const std::function<void(const StepResult&)>& watch) {
  if (data != data_) trainer_.use_data(*(data_ = data));
  int64_t told = steps_done();
  const auto tell = [&](const StepReport& report, const Metrics& /*metrics*/) {
    if (report.step > told) watch(result_of(report));
    told = std::max(told, report.step);
  };
  trainer_.train({.last_step = told + std::min(steps, INT64_MAX - told),
                  .on_step = tell,
                  .on_new_workers = [this] { adopt_workers(); }});
  obey_requests();
}

std::vector<Array> Session::evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs) {
  const std::vector<int> values = outputs.empty() ? outputs_ : evaluations_->values_of(outputs);
  evaluations_->check_names(feeds);
  Values results;
  if (!trainer_.plan().options().optimizer && values == outputs_) {
    run_unchanged(feeds, planned(), 0);
    read(values, planned(), 0, results);
  } else {
    run_evaluation_plan(values, feeds, /*training=*/false, results);
  }
  obey_requests();
  return in_order(values, std::move(results));
}

std::vector<Array> Session::predict(const Arrays& samples, const std::vector<Tensor>& outputs) {
  evaluations_->check_names(samples);
  return predict_in_batches(*evaluations_->graph(), samples,
                            [&](const Arrays& feeds) { return evaluate(feeds, outputs); });
}

Arrays Session::gradients(const Arrays& feeds) {
  require_optimizer("gradients");
  evaluations_->check_names(feeds);
  run_unchanged(feeds, planned(), 0);
  Arrays gradients = trainer_.coordinator().read(PortKind::kGradient);
  obey_requests();
  return gradients;
}

std::vector<Array> Session::outputs(const Arrays& feeds) {
  evaluations_->check_names(feeds);
  run_unchanged(feeds, planned(), 0);
  Values results;
  read(outputs_, planned(), 0, results);
  obey_requests();
  return in_order(outputs_, std::move(results));
}

Array Session::parameter(const std::string& name) {
  require_parameter(name);
  Arrays read = trainer_.coordinator().read(PortKind::kParameter, {name});
  return std::move(widened_as_declared(planned(), std::move(read)).at(name));
}

Arrays Session::parameters() {
  return widened_as_declared(planned(), trainer_.coordinator().read(PortKind::kParameter));
}

void Session::set_parameters(const Arrays& values) {
  const Ir& graph = *planned().graph;
  for (const auto& [name, value] : values) {
    require_parameter(name);
    const Shape& shape = graph.type(graph.sources.at(name)).shape;
    if (value.shape() != shape) {
      throw ValueError(fmt::format("{}: its new value has shape {}, but must have {}",
                                   describe_source(graph, name), to_string(value.shape()),
                                   to_string(shape)));
    }
    check_elements(graph, name, value, "its new value");
  }
  require_same_literals(graph, values);
  warn_of_rounding(planned(), values);
  trainer_.coordinator().write_parameters(values);
  trainer_.note_change();
}

void Session::save(const std::filesystem::path& folder) {
  CheckpointDraft draft(folder);
  trainer_.coordinator().save(draft.path());
  draft.commit(trainer_.plan().devices(), trainer_.state());
}

std::filesystem::path Session::checkpoint() {
  if (!trainer_.run().has_folder())
    throw ValueError("the job has no `out` for its checkpoints, so name a folder to save to");
  return trainer_.checkpoint();
}

void Session::obey_requests() {
  const std::string by = trainer_.stopped_by();
  if (by.empty()) return trainer_.save_if_due();
  if (interruption()) return;  // The job ends with that, once the call has returned.
  trainer_.end(RunPhase::kStopped, by);
  const std::string saved = trainer_.last_saved().checkpoint;
  stopped_ = fmt::format("Stopped by {} after step {}.{}{}", by, steps_done(),
                         saved.empty() ? "" : " The checkpoint is ", saved);
  throw Exit(*stopped_, trainer_.run().exit_status(RunPhase::kStopped));
}

void Session::load(const std::filesystem::path& folder, bool with_state) {
  require_same_literals(*planned().graph, folder);
  if (with_state) return trainer_.load(folder);
  const auto [found, state] =
      load_checkpoint(folder, trainer_.coordinator(), *planned().data, /*with_state=*/false);
  warn_of_rounding(planned(), found);
  trainer_.note_weights_of(state);
  trainer_.note_change();
}

void Session::require_optimizer(std::string_view call) const {
  if (trainer_.plan().options().optimizer) return;
  throw ValueError(fmt::format(
      "{} needs a plan with an optimizer, and this one is forward-only. Plan with an optimizer, or "
      "call evaluate.",
      call));
}

void Session::require_parameter(const std::string& name) const {
  constexpr size_t kNamesShown = 8;
  const Ir& graph = *planned().graph;
  const auto found = graph.sources.find(name);
  if (found != graph.sources.end() && is_variable(graph.producer(found->second))) return;
  std::vector<std::string> names;
  for (const auto& [other, value] : graph.sources) {
    if (is_variable(graph.producer(value)) && names.size() <= kNamesShown)
      names.push_back(names.size() < kNamesShown ? fmt::format("\"{}\"", other) : "...");
  }
  if (names.empty()) names.emplace_back("none");
  throw ValueError(fmt::format("the job has no parameter or buffer \"{}\"; it has {}", name,
                               fmt::join(names, ", ")));
}

void Session::run_unchanged(const Arrays& feeds, const Planned& planned, int plan) {
  check_needed_feeds(planned, feeds);
  trainer_.coordinator().start_step(
      {.step = steps_done() + 1, .feeds = &feeds, .update = false, .plan = plan});
  trainer_.coordinator().finish_step();
}

void Session::read(const std::vector<int>& values, const Planned& planned, int plan,
                   Values& results) {
  std::map<int, size_t> places;
  for (size_t i = planned.outputs.size(); i-- > 0;) places[planned.outputs[i]] = i;
  PortNames names;
  for (int value : values) names.insert(output_name(places.at(value)));
  Arrays ports = trainer_.coordinator().read(PortKind::kOutput, names, plan);
  for (int value : values) {
    const size_t output = places.at(value);
    if (const auto port = ports.extract(output_name(output)))
      results[value] = as_declared(planned, output, std::move(port.mapped()));
  }
}

void Session::run_evaluation_plan(const std::vector<int>& values, const Arrays& feeds,
                                  bool training, Values& results) {
  const EvaluationPlan& evaluation = evaluations_->get(values, training);
  run_unchanged(feeds, PlanAccess::get(evaluation.plan), evaluation.number);
  read(values, PlanAccess::get(evaluation.plan), evaluation.number, results);
}

}  // namespace shardwright::internal
