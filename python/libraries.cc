// Users' ops and libraries, and the built-in libraries that are more than ops.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>

#include "core/op/library.h"
#include "core/ops/linalg.h"
#include "python/binding.h"
#include "runtime/exec/communicator.h"
#include "runtime/exec/library_list.h"

namespace shardwright::python {
namespace {

using Settings = std::map<std::string, nb::object>;
using Names = std::vector<std::string>;
using Body = std::function<te::Tensors(te::Tensors, Settings)>;
using Check = std::function<std::string(std::string device,
                                        std::vector<std::pair<ElementType, Shape>>, Settings)>;

Settings settings_of(const Attrs& attrs) {
  Settings settings;
  for (const auto& [name, value] : attrs) settings[name] = from_attr(value);
  return settings;
}

// These are called only while a node is made, and so with the GIL.
OpBody body_of(const std::optional<Body>& body) {
  if (!body) return nullptr;
  return [body = *body](const te::Tensors& inputs, const Attrs& attrs) {
    return body(inputs, settings_of(attrs));
  };
}

void make_expansion(Expansion* self, const std::string& name, const Names& environments,
                    const Check& check, const Body& body) {
  const auto check_op = [check](const Site& site) {
    std::vector<std::pair<ElementType, Shape>> inputs;
    for (const Site::Input& input : site.inputs)
      inputs.emplace_back(ElementType{input.dtype}, input.shape);
    return check(to_string(site.device), inputs, settings_of(site.settings));
  };
  new (self) Expansion{name, environments, std::nullopt, check_op, body_of(body)};
}

Attrs attrs_of(const Settings& settings) {
  Attrs attrs;
  for (const auto& [name, value] : settings) {
    const std::optional<Attr> attr = to_attr(value);
    if (!attr)
      throw TypeError(fmt::format(
          "the setting \"{}\" must be a number, a str, a dtype or a list of numbers", name));
    attrs[name] = *attr;
  }
  return attrs;
}

void bind_registry(nb::module_& module) {
  nb::class_<Environment>(module, "Environment")
      .def(nb::init<std::string, Names, std::function<std::string()>>());
  nb::class_<Expansion>(module, "Expansion").def("__init__", make_expansion);
  nb::class_<LibraryNode>(module, "LibraryNode")
      .def("__init__",
           [](LibraryNode* self, const std::string& name, const Body& body,
              const std::optional<Body>& grad, const std::vector<Expansion>& expansions) {
             new (self) LibraryNode{name, body_of(body), body_of(grad), expansions};
           });
  module.def(
      "register_library",
      [](const std::string& name, const Names& needs, const std::vector<Environment>& environments,
         const std::vector<LibraryNode>& nodes, const std::string& fallback) {
        register_library({name, needs, environments, nodes, fallback});
      });
  module.def("user_op",
             [](const std::string& name, const Body& body, const std::optional<Body>& grad) {
               return register_op(name, body_of(body), body_of(grad))();
             });
  module.def("library_node",
             [](const std::string& library, const std::string& node, const Settings& settings) {
               return library_node(library, node, attrs_of(settings));
             });
  module.def("library_body", [](const std::string& library, const std::string& node,
                                const te::Tensors& inputs, const Settings& settings) {
    return library_body(library, node)(inputs, attrs_of(settings));
  });
  module.def("load_plugin", [](const std::string& path) { load_plugin(path); });
  module.def("library_needs", [] {
    std::vector<std::pair<std::string, Names>> all;
    for (const Library& library : libraries()) all.emplace_back(library.name, library.needs);
    return all;
  });
  module.def("list_expansions", [] {
    std::vector<std::tuple<std::string, std::string, std::string, std::string>> all;
    for (const ExpansionStatus& each : list_expansions())
      all.emplace_back(each.library, each.node, each.expansion, each.why_not);
    return all;
  });
}

void bind_communicator(nb::module_& module) {
  using comm::Communicator;
  using comm::ReduceOp;
  nb::class_<Communicator>(module, "Communicator")
      .def_static("mpi", [] { return without_gil(Communicator::mpi); })
      .def_static("local", Communicator::local)
      .def_static("nccl_id",
                  [] {
                    const std::string id = Communicator::nccl_id();
                    return nb::bytes(id.data(), id.size());
                  })
      .def_static("nccl",
                  [](const nb::bytes& given, int rank, int size, int gpu) {
                    const std::string id(given.c_str(), given.size());
                    return without_gil([&] { return Communicator::nccl(id, rank, size, gpu); });
                  })
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def("send", [](const Communicator& self, const Array& x,
                      int to) { run_without_gil([&] { self.send(x, to); }); })
      .def("receive", [](const Communicator& self,
                         int from) { return without_gil([&] { return self.receive(from); }); })
      .def("collective", [](const Communicator& self, const std::string& name, const Array& x,
                            int root, const std::string& how) {
        const auto op = choose<ReduceOp>(
            "the op", how,
            {{"sum", ReduceOp::kSum}, {"max", ReduceOp::kMax}, {"min", ReduceOp::kMin}});
        return without_gil([&] {
          if (name == "all_reduce") return self.all_reduce(x, op);
          if (name == "reduce") return self.reduce(x, root, op);
          if (name == "broadcast") return self.broadcast(x, root);
          if (name == "all_gather") return self.all_gather(x);
          return name == "reduce_scatter" ? self.reduce_scatter(x, op) : self.all_to_all(x);
        });
      });
}

}  // namespace

void bind_libraries(nb::module_& module) {
  bind_registry(module);
  bind_communicator(module);
  module.def("pgemm", pblas::pgemm);
  module.def("pgemv", pblas::pgemv);
}

}  // namespace shardwright::python
