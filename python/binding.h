// What the parts of the module shardwright._core share. The module is private: the package beside
// it checks Python's arguments and gives users their classes.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <initializer_list>

#include "core/base/array_view.h"
#include "core/base/error.h"
#include "core/base/types.h"
#include "core/optim/optim.h"

namespace shardwright::python {

namespace nb = nanobind;

void bind_arrays(nb::module_& module);
void bind_graphs(nb::module_& module);
void bind_primitives(nb::module_& module);
void bind_catalog(nb::module_& module);
void bind_optimizers(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_models(nb::module_& module);
void bind_onnx(nb::module_& module);
void bind_jobs(nb::module_& module);
void bind_te(nb::module_& module);
void bind_libraries(nb::module_& module);

// Wrappers that let an enumeration and a variant be bound as Python classes.
struct ElementType {
  DType dtype;
};
struct Optimizer {
  optim::Optimizer optimizer;
};

// A view of another library's array. `owner` keeps that array alive.
struct Borrowed {
  ArrayView view;
  std::shared_ptr<void> owner;
};

// Returns nothing for a value that no attribute can hold. An integer past 64 bits is a ValueError.
std::optional<Attr> to_attr(nb::handle value);
nb::object from_attr(const Attr& attr);

// The GIL guards every graph and all marks, so `work` must read neither.
void run_without_gil(const std::function<void()>& work);

template <typename Work>
auto without_gil(Work work) {
  std::optional<decltype(work())> result;
  run_without_gil([&] { result.emplace(work()); });
  return *std::move(result);
}

// Runs Python's signal handlers, and throws what they raise. Call it from work without the GIL.
void poll_signals();

// Returns the option called `name`, or throws a ValueError that lists the names.
template <typename T>
T choose(std::string_view what, std::string_view name,
         std::initializer_list<std::pair<std::string_view, T>> options) {
  std::vector<std::string_view> names;
  for (const auto& option : options) {
    if (option.first == name) return option.second;
    names.push_back(option.first);
  }
  throw ValueError(fmt::format(R"({} "{}" is not supported. It must be one of "{}")", what, name,
                               fmt::join(names, R"(", ")")));
}

}  // namespace shardwright::python
