#include "launcher/job/session.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include "core/error.h"
#include "launcher/job/predict.h"
#include "launcher/tokenizer_check.h"
#include "parallel/side_plan.h"
#include "runtime/checkpoint_folder.h"

namespace shardwright::internal {
namespace {

// An output that is just a parameter has that parameter's memory, which the update overwrites.
std::set<int> outputs_kept_by(const Planned& planned) {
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
  std::set<int> kept;
  for (size_t i = 0; i < planned.outputs.size(); ++i) {
    if (!overwritten.contains(output_name(i))) kept.insert(planned.outputs[i]);
  }
  return kept;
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

RunState state_of(const Ir& graph, int64_t step) {
  RunState state{.step = step, .seed = graph.seed};
  if (!graph.provenance.empty()) state.model[kProvenance] = graph.provenance;
  return state;
}

RunJob describe_run(const Plan& plan) {
  const Planned& planned = PlanAccess::get(plan);
  RunJob job{plan, fmt::format("a graph on {} {} device{}", plan.devices(),
                               to_string(planned.data->device), plan.devices() == 1 ? "" : "s")};
  std::tie(job.batch, job.seq) = batch_and_seq(*planned.graph);
  job.state = state_of(*planned.graph, 0);
  return job;
}

}  // namespace

Session::Session(const Plan& plan, const LaunchOptions& options)
    : outputs_(PlanAccess::get(plan).outputs),
      host_(with_every_parameter(plan)),
      kept_(outputs_kept_by(planned())) {
  options.run.out.empty() ? start_alone(options) : start_run(options);
  sides_.emplace(host_, *coordinator_, options.with_graph);
}

Session::~Session() {
  if (!run_ || run_ended_) return;
  const std::optional<std::string> why = crew_->failure();
  run_->finish(why ? RunPhase::kFailed : RunPhase::kDone, why.value_or(""));
}

void Session::start_alone(const LaunchOptions& options) {
  const RunSettings& settings = options.run;
  if (settings.resume || settings.save_every != 0 || settings.keep_last != 0 ||
      !settings.hostfile.empty() || settings.metrics_port) {
    throw ValueError(
        "resume, save_every, keep_last, hostfile and metrics_port need `out`, the "
        "folder of the run");
  }
  Site site = find_site(settings, options.program);
  if (site.task && site.task->number == 0 && host_.devices() > 1) {
    warn(
        fmt::format("each of the {} tasks of {} is starting a job of its own. Give `out` for one "
                    "job over them all, or `local` if that is meant.",
                    site.task->count, site.task->scheduler));
  }
  site.task.reset();
  check_site(site, host_.devices(), planned().data->device);
  own_launcher_.emplace(site, settings, HubHooks(), options.poll);
  crew_ = &own_launcher_->start(host_.devices(), planned().options.device, options.log_directory,
                                planned().options.deterministic);
  coordinator_ = &own_coordinator_.emplace(*crew_, planned().data);
  coordinator_->write_given(*planned().graph);
}

void Session::start_run(const LaunchOptions& options) {
  const Site site = find_site(options.run, options.program);
  check_site(site, host_.devices(), planned().data->device);
  if (site.task && site.task->number > 0)
    throw Exit("this task's part in the job has ended",
               follow_run(site, options.run, options.poll));
  require_free(options.run.out, options.run.resume);
  run_.emplace(site, options.run, std::vector{SIGTERM, SIGUSR1}, options.poll);
  run_->begin(describe_run(host_));
  try {
    coordinator_ = &run_->start_workers();
  } catch (const std::exception& error) {
    run_->finish(RunPhase::kFailed, error.what());
    throw;
  }
  crew_ = &run_->crew();
  steps_ = run_->step();
  run_->begin_training();
}

std::optional<std::string> Session::failure() {
  if (run_ended_) return run_ended_;
  if (!coordinator_->settled())
    crew_->fail("an earlier call was cut short, so the workers have stopped");
  return crew_->failure();
}

StepResult Session::step(const Arrays& feeds, const StepOptions& options) {
  require_optimizer("step");
  if (options.lr) lr::check(*options.lr);
  const std::vector<int> values = sides_->values_of(options.fetch);
  sides_->check_names(feeds);
  check_needed_feeds(planned(), feeds);
  std::vector<int> kept;
  std::vector<int> others;
  for (int value : values) (kept_.contains(value) ? kept : others).push_back(value);

  Values fetched;
  if (!others.empty()) compute_beside(others, feeds, /*training=*/true, fetched);
  StepResult result = update(&feeds, options.lr);
  if (!kept.empty()) read(kept, planned(), 0, fetched);
  result.fetched = in_order(values, std::move(fetched));
  obey_requests();
  return result;
}

std::shared_ptr<const DataSource> Session::check_data(const data::Dataset& dataset) {
  require_optimizer("fit");
  if (const auto* tokens = std::get_if<data::Tokens>(&dataset)) {
    const std::vector<std::string> paths(tokens->paths.begin(), tokens->paths.end());
    check_tokenizers(*planned().graph, paths);
    if (has_documents(paths) && !planned().inputs.contains("positions")) {
      warn(
          "the data's documents will attend to each other, as the graph has no input "
          "\"positions\". Make the model with packed=True.");
    }
  }
  return std::make_shared<const DataSource>(
      check_dataset(planned(), dataset, [this] { crew_->poll(); }).source);
}

StepResult Session::step(const std::shared_ptr<const DataSource>& source) {
  if (source != source_) {
    source_ = nullptr;
    coordinator_->use_data(*source);
    source_ = source;
  }
  StepResult result = update(nullptr, std::nullopt);
  obey_requests();
  return result;
}

std::vector<Array> Session::evaluate(const Arrays& feeds, const std::vector<Tensor>& outputs) {
  const std::vector<int> values = outputs.empty() ? outputs_ : sides_->values_of(outputs);
  sides_->check_names(feeds);
  Values results;
  if (!host_.options().optimizer && values == outputs_) {
    run_unchanged(feeds, planned(), 0);
    read(values, planned(), 0, results);
  } else {
    compute_beside(values, feeds, /*training=*/false, results);
  }
  return in_order(values, std::move(results));
}

std::vector<Array> Session::predict(const Arrays& samples, const std::vector<Tensor>& outputs) {
  sides_->check_names(samples);
  return predict_in_batches(*sides_->graph(), samples,
                            [&](const Arrays& feeds) { return evaluate(feeds, outputs); });
}

Arrays Session::gradients(const Arrays& feeds) {
  require_optimizer("gradients");
  sides_->check_names(feeds);
  run_unchanged(feeds, planned(), 0);
  return coordinator_->read(PortKind::kGradient);
}

std::vector<Array> Session::outputs(const Arrays& feeds) {
  sides_->check_names(feeds);
  run_unchanged(feeds, planned(), 0);
  Values results;
  read(outputs_, planned(), 0, results);
  return in_order(outputs_, std::move(results));
}

Array Session::parameter(const std::string& name) {
  require_parameter(name);
  return std::move(coordinator_->read(PortKind::kParameter, {name}).at(name));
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
  coordinator_->write_parameters(values);
}

void Session::save(const std::filesystem::path& folder) {
  CheckpointDraft draft(folder);
  coordinator_->save(draft.path());
  draft.commit(crew_->ranks(), state_of(*planned().graph, steps_));
}

std::filesystem::path Session::checkpoint() {
  if (!run_)
    throw ValueError("the job has no `out` for its checkpoints, so name a folder to save to");
  const SaveOutcome outcome = run_->save(/*again=*/true);
  if (!outcome.error.empty()) throw Error(outcome.error);
  return outcome.checkpoint;
}

void Session::obey_requests() {
  if (!run_) return;
  if (run_->stopped_by().empty()) {
    if (run_->saves_after(steps_)) run_->save_in_background();
    return;
  }
  run_ended_ = fmt::format("Stopped by {} after step {}. The checkpoint is {}", run_->stopped_by(),
                           steps_, checkpoint().string());
  run_->finish(RunPhase::kStopped);
  throw Exit(*run_ended_, kExitStopped);
}

void Session::load(const std::filesystem::path& folder, bool with_state) {
  const std::filesystem::path path = find_checkpoint(folder);
  const Checkpoint checkpoint(path);
  require_suitable(path, checkpoint, *planned().data, with_state);
  coordinator_->restore(path, with_state);
  if (!with_state) return;
  steps_ = checkpoint.state().step;
  if (run_) run_->rewind(steps_);
}

void Session::require_optimizer(std::string_view call) const {
  if (host_.options().optimizer) return;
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

StepResult Session::update(const Arrays* feeds, std::optional<double> lr) {
  const Clock::time_point began = Clock::now();
  coordinator_->start_step({.step = steps_ + 1, .feeds = feeds, .lr = lr});
  const StepReport report = coordinator_->finish_step();
  ++steps_;
  if (run_) run_->set_step(steps_);
  require_finite(report);
  if (run_) run_->record(report, Clock::now() - began);
  return {.loss = report.loss, .grad_norm = report.grad_norm, .lr = report.lr, .step = steps_};
}

void Session::run_unchanged(const Arrays& feeds, const Planned& planned, int plan) {
  check_needed_feeds(planned, feeds);
  coordinator_->start_step({.step = steps_ + 1, .feeds = &feeds, .update = false, .plan = plan});
  coordinator_->finish_step();
}

void Session::read(const std::vector<int>& values, const Planned& planned, int plan,
                   Values& results) {
  std::map<int, size_t> places;
  for (size_t i = planned.outputs.size(); i-- > 0;) places[planned.outputs[i]] = i;
  PortNames names;
  for (int value : values) names.insert(output_name(places.at(value)));
  Arrays ports = coordinator_->read(PortKind::kOutput, names, plan);
  for (int value : values) {
    const size_t output = places.at(value);
    if (const auto port = ports.extract(output_name(output)))
      results[value] = as_declared(planned, output, std::move(port.mapped()));
  }
}

void Session::compute_beside(const std::vector<int>& values, const Arrays& feeds, bool training,
                             Values& results) {
  const SidePlan& side = sides_->get(values, training);
  run_unchanged(feeds, PlanAccess::get(side.plan), side.number);
  read(values, PlanAccess::get(side.plan), side.number, results);
}

}  // namespace shardwright::internal
