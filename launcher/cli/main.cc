// The `shardwright` command: flags in, an exit status out.
#include <algorithm>
#include <iostream>

#include "core/base/error.h"
#include "core/op/library.h"
#include "launcher/cli/flags.h"
#include "launcher/cli/python.h"
#include "launcher/os/process.h"

namespace shardwright::internal {
namespace {

int dispatch(const Flags& flags) {
  const std::string& command = flags.command;
  const std::filesystem::path& out = flags.run.settings.out;
  for (const std::string& plugin : flags.job.plugins) load_plugin(plugin);
  if (command == "libraries") return libraries_command(flags.json);
  if (command == "train") return train_command(flags.job, flags.run);
  if (command == "plan") return plan_command(flags.job, flags.plan, flags.json);
  if (command == "calibrate")
    return calibrate_command(flags.job, flags.run.settings, flags.cluster_file);
  if (command == "verify") return verify_command(flags.job, flags.json);
  if (command == "doctor") return doctor_command(flags.job, flags.run.settings, flags.json);
  if (command == "export") return export_command(flags.exported);
  if (command == "status") return status_command(out, flags.json);
  if (command == "top") return top_command(out);
  if (command == "trace") return trace_command(out, flags.trace);
  if (command == "save" || command == "stop") return save_command(out, command == "stop");
  if (command == "worker") run_worker(flags.worker);
  if (command == "supervisor") run_supervisor(flags.supervisor);
  return kExitDone;
}

// Some values are refused only when they are used. The message then has the flag or the value.
std::string with_config_line(const std::string& what, const std::vector<ConfigEntry>& entries) {
  const auto has = [&](const std::string& text) { return what.find(text) != std::string::npos; };
  const auto quotes = [&](const std::string& value) {
    return has('"' + value + '"') || has('/' + value + '"');
  };
  for (const ConfigEntry& entry : entries) {
    if (has(entry.flag + " ") || std::ranges::any_of(entry.values, quotes))
      return entry.place + ": " + what;
  }
  return what;
}

int run(int argc, char** argv) {
  if (const std::string_view first = argc > 1 ? argv[1] : "";
      first == "generate" || first == "prepare")
    run_in_python(argv[1], {argv + 2, argv + argc});
  const std::optional<Flags> flags = parse_flags(argc, argv);
  try {
    return flags ? dispatch(*flags) : kExitDone;
  } catch (const ValueError& error) {
    throw ValueError(with_config_line(error.what(), flags->from_config));
  }
}

int complain(std::string_view what, int status) {
  std::cerr << "shardwright: error: " + std::string(what) + "\n";
  return status;
}

}  // namespace

int run_and_complain(const std::function<int()>& command) {
  try {
    return command();
  } catch (const ValueError& error) {
    return complain(error.what(), kExitBadInput);
  } catch (const TypeError& error) {
    return complain(error.what(), kExitBadInput);
  } catch (const PlanError& error) {
    return complain(error.what(), kExitBadInput);
  } catch (const std::bad_alloc&) {
    return complain("out of memory", kExitFailed);
  } catch (const std::exception& error) {
    return complain(error.what(), kExitFailed);
  }
}

}  // namespace shardwright::internal

int main(int argc, char** argv) {
  namespace internal = shardwright::internal;
  internal::raise_open_file_limit();
  return internal::run_and_complain([&] { return internal::run(argc, argv); });
}
