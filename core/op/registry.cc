#include "core/op/registry.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <set>

#include "core/base/error.h"
#include "core/ops/custom.h"

namespace shardwright {
namespace internal {
namespace {

// Never destroyed, since its functions may belong to an interpreter that has ended. Users' code is
// not called under its lock.
struct Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<const Library>> libraries;
  size_t builtin = 0;
  std::vector<std::filesystem::path> plugins;
};

std::vector<Library (*)()>& added_builtins() {
  static std::vector<Library (*)()> makers;
  return makers;
}

Registry& registry() {
  static Registry* const kRegistry = [] {
    auto* made = new Registry();
    for (Library& library : builtin_libraries())
      made->libraries.push_back(std::make_shared<const Library>(std::move(library)));
    for (const auto make : added_builtins())
      made->libraries.push_back(std::make_shared<const Library>(make()));
    made->builtin = made->libraries.size();
    return made;
  }();
  return *kRegistry;
}

std::vector<std::shared_ptr<const Library>> registered() {
  const std::lock_guard lock(registry().mutex);
  return registry().libraries;
}

template <typename Named>
const Named* named(const std::vector<Named>& list, const std::string& name) {
  const auto found = std::ranges::find(list, name, &Named::name);
  return found == list.end() ? nullptr : &*found;
}

class LibraryCheck {
 public:
  explicit LibraryCheck(const Library& library) : library_(library) {}

  void run() {
    check_user_name(library_.name);
    for (const std::string& need : library_.needs) {
      if (need == library_.name) refuse("it needs itself");
    }
    borrow_environments();
    for (const Environment& environment : library_.environments) {
      for (const std::string& need : environment.needs) require_environment(need);
      if (!taken_.insert(environment.name).second)
        refuse(fmt::format("there is already an environment \"{}\"", environment.name));
      usable_.insert(environment.name);
    }
    for (const LibraryNode& node : library_.nodes) check_node(node);
  }

 private:
  [[noreturn]] void refuse(const std::string& why) const {
    throw ValueError(
        fmt::format("the library \"{}\" cannot be registered: {}", library_.name, why));
  }

  // The built-in environments are open to all.
  void borrow_environments() {
    std::set<std::string> missing(library_.needs.begin(), library_.needs.end());
    size_t number = 0;
    for (const auto& other : registered()) {
      const bool is_builtin = number++ < registry().builtin;
      if (other->name == library_.name && is_builtin) refuse("it is built in");
      if (other->name == library_.name) continue;
      const bool is_needed = missing.erase(other->name) > 0;
      for (const Environment& environment : other->environments) {
        taken_.insert(environment.name);
        if (is_needed || is_builtin) usable_.insert(environment.name);
      }
    }
    if (!missing.empty())
      refuse(fmt::format("it needs \"{}\", which must be registered or loaded first",
                         *missing.begin()));
  }

  void require_environment(const std::string& name) const {
    if (usable_.contains(name)) return;
    refuse(
        fmt::format("the environment \"{}\" is neither an earlier one of its own, nor of a library "
                    "that it needs",
                    name));
  }

  void check_node(const LibraryNode& node) const {
    check_user_name(node.name);
    if (named(library_.nodes, node.name) != &node)
      refuse(fmt::format("it has two nodes \"{}\"", node.name));
    if (!node.body) refuse(fmt::format("its node \"{}\" has no body", node.name));
    for (const Expansion& expansion : node.expansions) {
      check_user_name(expansion.name);
      if (expansion.name == kPure || named(node.expansions, expansion.name) != &expansion)
        refuse(fmt::format(R"(its node "{}" has two expansions "{}")", node.name, expansion.name));
      if (!expansion.body == !expansion.run)
        refuse(fmt::format("its expansion \"{}\" needs either a body or a run", expansion.name));
      for (const std::string& name : expansion.environments) require_environment(name);
    }
  }

  const Library& library_;
  std::set<std::string> taken_;
  std::set<std::string> usable_;
};

}  // namespace

bool add_builtin_library(Library (*make)()) {
  added_builtins().push_back(make);
  return true;
}

Library find_library(const std::string& name) {
  std::vector<std::string> names;
  for (const auto& library : registered()) {
    if (library->name == name) return *library;
    names.push_back(library->name);
  }
  throw ValueError(fmt::format(
      "there is no library \"{}\", only {}. A native one is loaded with --plugin, or load_plugin",
      name, fmt::join(names, ", ")));
}

const LibraryNode& find_node(const Library& library, const std::string& name) {
  if (const LibraryNode* node = named(library.nodes, name)) return *node;
  throw ValueError(fmt::format(R"(the library "{}" has no node "{}")", library.name, name));
}

std::vector<Environment> environments_of(const std::vector<std::string>& names) {
  const auto all = registered();
  std::vector<Environment> order;
  std::set<std::string> seen;
  const std::function<void(const std::string&)> visit = [&](const std::string& name) {
    if (!seen.insert(name).second) return;
    for (const auto& library : all) {
      const Environment* found = named(library->environments, name);
      if (found == nullptr) continue;
      std::ranges::for_each(found->needs, visit);
      return order.push_back(*found);
    }
    throw ValueError(fmt::format("there is no environment \"{}\"", name));
  };
  std::ranges::for_each(names, visit);
  return order;
}

std::string why_not_here(const Expansion& expansion) {
  for (const Environment& environment : environments_of(expansion.environments)) {
    const std::string why = environment.check ? environment.check() : "";
    if (!why.empty())
      return fmt::format("its environment \"{}\" cannot be had: {}", environment.name, why);
  }
  return "";
}

std::string why_not(const Expansion& expansion, const Site& site) {
  const DeviceKind device =
      expansion.device.value_or(expansion.run ? DeviceKind::kCpu : site.device);
  if (device != site.device)
    return fmt::format("it runs on {}, and the plan is for {}", to_string(device),
                       to_string(site.device));
  return expansion.check_op ? expansion.check_op(site) : "";
}

std::vector<std::filesystem::path> loaded_plugins() {
  const std::lock_guard lock(registry().mutex);
  return registry().plugins;
}

}  // namespace internal

void* Handles::find(const std::string& environment) const {
  const auto found = by_name.find(environment);
  if (found != by_name.end() && found->second) return found->second.get();
  throw ValueError(fmt::format("the environment \"{}\" has set nothing up here", environment));
}

void register_library(Library library) {
  internal::LibraryCheck(library).run();
  auto entry = std::make_shared<const Library>(std::move(library));
  auto& all = internal::registry().libraries;
  const std::lock_guard lock(internal::registry().mutex);
  const auto found = std::ranges::find(all, entry->name, &Library::name);
  if (found == all.end()) return all.push_back(entry);
  found->swap(entry);
}

std::vector<Library> libraries() {
  std::vector<Library> all;
  for (const auto& library : internal::registered()) all.push_back(*library);
  return all;
}

OpBody library_body(const std::string& library, const std::string& node) {
  OpBody body = internal::find_node(internal::find_library(library), node).body;
  if (!body)
    throw ValueError(fmt::format(R"("{}" of "{}" is built in: apply it as an op)", node, library));
  return body;
}

Primitive library_node(const std::string& library, const std::string& node, Attrs settings) {
  library_body(library, node);
  return internal::custom_primitive(node, [=](const std::vector<internal::TensorType>& inputs) {
    const Library now = internal::find_library(library);
    return internal::trace(now, internal::find_node(now, node), inputs, settings);
  });
}

void load_plugin(const std::filesystem::path& path) {
  const std::filesystem::path file =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  if (std::ranges::count(internal::loaded_plugins(), file) > 0) return;
  void* plugin = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (plugin == nullptr)
    throw ValueError(fmt::format("the plug-in cannot be loaded: {}", dlerror()));
  const auto start = reinterpret_cast<void (*)()>(dlsym(plugin, "shardwright_plugin"));
  if (start == nullptr) {
    throw ValueError(fmt::format(
        R"("{}" is not a plug-in: it does not define extern "C" void shardwright_plugin())",
        file.string()));
  }
  start();
  const std::lock_guard lock(internal::registry().mutex);
  internal::registry().plugins.push_back(file);
}

}  // namespace shardwright
