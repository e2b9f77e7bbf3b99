// The module: its errors, and its dealings with the interpreter.
#include <chrono>
#include <cstring>
#include <thread>

#include "core/io/nvidia_libraries.h"
#include "launcher/job/job.h"
#include "python/binding.h"

namespace shardwright::python {
namespace {

// The GIL guards these. The interpreter ends a daemon thread in a way that C++ frames do not
// survive, so the exit waits until no thread is in a call, and lets no other begin one.
int calls_under_way = 0;
std::optional<std::thread::id> exiting_thread;

void end_thread_if_exiting() {
  if (!exiting_thread || exiting_thread == std::this_thread::get_id()) return;
  PyErr_SetNone(PyExc_SystemExit);
  throw nb::python_error();
}

void finish_calls() {
  exiting_thread = std::this_thread::get_id();
  while (calls_under_way > 0) {
    const nb::gil_scoped_release release;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// A message may quote a file's name, which need not be UTF-8.
template <typename Thrown>
void translate(nb::handle python_type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Thrown& error) {
          const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
              error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
          if (message.is_valid()) PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
        }
      },
      python_type.ptr());
}

nb::handle new_error(nb::module_& module, const char* name, const char* doc, nb::handle base) {
  const std::string full_name = std::string("shardwright.") + name;
  const nb::handle type = PyErr_NewExceptionWithDoc(full_name.c_str(), doc, base.ptr(), nullptr);
  if (!type.is_valid()) throw nb::python_error();
  module.attr(name) = type;
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::handle error = new_error(
      module, "Error", "A failure while running, such as a worker's.", PyExc_RuntimeError);
  // The last that is registered is tried first.
  translate<Error>(error);
  translate<PlanError>(new_error(module, "PlanError", "A plan cannot be made.", error));
  translate<ValueError>(PyExc_ValueError);
  translate<TypeError>(PyExc_TypeError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*unused*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Exit& exit) {
      PyErr_SetObject(PyExc_SystemExit, nb::int_(exit.status).ptr());
    }
  });
}

}  // namespace

void run_without_gil(const std::function<void()>& work) {
  struct Counted {
    Counted() { ++calls_under_way; }
    ~Counted() { --calls_under_way; }
  };
  end_thread_if_exiting();
  const Counted counted;
  const nb::gil_scoped_release release;
  work();
}

void poll_signals() {
  const nb::gil_scoped_acquire acquire;
  end_thread_if_exiting();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

NB_MODULE(_core, module) {
  // Objects that a program still holds when it exits are not leaks worth a warning.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = SHARDWRIGHT_VERSION;
  module.def("finish_calls", finish_calls);
  module.def("forget_other_threads", [] { calls_under_way = 0; });
  module.def("set_python_packages", [](const std::vector<std::string>& folders) {
    internal::set_python_packages({folders, /*run_here=*/true});
  });
  bind_errors(module);
  bind_arrays(module);
  bind_graphs(module);
  bind_models(module);
  bind_onnx(module);
  bind_primitives(module);
  bind_catalog(module);
  bind_optimizers(module);
  bind_plans(module);
  bind_jobs(module);
  bind_te(module);
  bind_libraries(module);
}

}  // namespace shardwright::python
