#include "models/onnx/file.h"

#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/unknown_field_set.h>
#include <onnx/onnx.pb.h>

#include <algorithm>
#include <climits>
#include <deque>
#include <set>

#include "core/base/error.h"
#include "core/io/files.h"

namespace shardwright::internal::onnx {
namespace {

namespace fs = std::filesystem;
using ::onnx::TensorProto;

bool is_default(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

std::string qualified(const std::string& domain, const std::string& name) {
  return is_default(domain) ? name : domain + "." + name;
}

template <typename Message>
int64_t opset_of(const Message& message, int64_t fallback) {
  for (const ::onnx::OperatorSetIdProto& opset : message.opset_import()) {
    if (is_default(opset.domain())) return opset.version();
  }
  return fallback;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// Numbers that are not raw lie in a field that is at least as wide as they are.
template <typename Field>
std::string narrowed(const Field& field, size_t width) {
  std::string bytes;
  bytes.reserve(field.size() * width);
  for (const auto& number : field) bytes.append(reinterpret_cast<const char*>(&number), width);
  return bytes;
}

std::string bytes_of_fields(const TensorProto& tensor, DType dtype) {
  const auto width = static_cast<size_t>(size_of(dtype));
  if (dtype == DType::kFloat32) return narrowed(tensor.float_data(), width);
  if (dtype == DType::kFloat64) return narrowed(tensor.double_data(), width);
  if (dtype == DType::kInt64) return narrowed(tensor.int64_data(), width);
  if (dtype == DType::kUInt32 || dtype == DType::kUInt64)
    return narrowed(tensor.uint64_data(), width);
  return narrowed(tensor.int32_data(), width);
}

// Clearing a field would keep its memory.
void drop_data(TensorProto& tensor) {
  TensorProto full;
  full.Swap(&tensor);
  full.clear_raw_data();
  full.clear_float_data();
  full.clear_double_data();
  full.clear_int32_data();
  full.clear_int64_data();
  full.clear_uint64_data();
  tensor.CopyFrom(full);
}

// The messages in one field, which is newer than the .proto of some distributions.
template <typename Entry, typename Message>
std::vector<Entry> newer_field(const Message& message, int number) {
  google::protobuf::UnknownFieldSet fields;
  fields.ParseFromString(message.SerializeAsString());
  std::vector<Entry> entries;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    Entry entry;
    if (field.number() == number &&
        field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED &&
        entry.ParseFromString(field.length_delimited())) {
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

// `number` is that of the message's field `metadata_props`.
template <typename Message>
Metadata metadata_of(const Message& message, int number) {
  Metadata metadata;
  for (const auto& entry : newer_field<::onnx::StringStringEntryProto>(message, number))
    metadata[entry.key()] = entry.value();
  return metadata;
}

Array transposed(const Array& matrix) {
  const Shape shape = {matrix.shape()[1], matrix.shape()[0]};
  Array result(matrix.dtype(), shape);
  copy_strided(shape, size_of(matrix.dtype()), matrix.bytes().data(), {1, shape[0]},
               result.bytes().data(), {shape[1], 1});
  return result;
}

class Reader {
 public:
  explicit Reader(fs::path path) : path_(std::move(path)) {}

  File run() {
    ::onnx::ModelProto model = parse();
    file_.opset = opset_of(model, 0);
    file_.is_from_pytorch = model.producer_name() == "pytorch";
    file_.graph = subgraph(*model.mutable_graph(), true);
    for (::onnx::FunctionProto& function : *model.mutable_functions()) add_function(function);
    if (file_.is_from_pytorch) read_metadata(*model.mutable_graph());
    file_.skeleton = model.SerializeAsString();
    return std::move(file_);
  }

 private:
  // From a stream, so that the file and the message are not both in memory.
  ::onnx::ModelProto parse() const {
    const MappedFile mapped(path_);
    if (mapped.bytes().starts_with("version https://git-lfs"))
      refuse_file(path_, "is a Git LFS pointer, and not the model. Fetch it with git lfs pull");
    if (mapped.bytes().size() > INT_MAX) refuse_file(path_, "is past ONNX's limit of 2 GiB");
    const FileHandle handle(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
    google::protobuf::io::FileInputStream stream(handle.number(), 1 << 20);
    ::onnx::ModelProto model;
    // The opsets come after the graph.
    if (!model.ParseFromZeroCopyStream(&stream) || !model.has_graph() ||
        model.opset_import().empty())
      refuse_file(path_, "is truncated or damaged, nests graphs over 30 deep, or is no ONNX model");
    return model;
  }

  void read_metadata(::onnx::GraphProto& graph) {
    constexpr int kOfGraph = 16;
    constexpr int kOfNode = 9;
    constexpr int kOfValue = 4;
    file_.metadata = metadata_of(graph, kOfGraph);
    if (file_.metadata.empty()) return;
    for (const ::onnx::ValueInfoProto& value : graph.value_info())
      file_.value_metadata[value.name()] = metadata_of(value, kOfValue);
    for (int n = 0; n < graph.node_size(); ++n) {
      Operation& operation = file_.graph.operations[n];
      Metadata record = metadata_of(graph.node(n), kOfNode);
      operation.aten_call = record["pkg.torch.onnx.fx_node"];
      operation.stack_trace = record["pkg.torch.onnx.stack_trace"];
      // The list has each module's class, and then the operator.
      operation.module_depth =
          static_cast<int>(std::ranges::count(record["pkg.torch.onnx.class_hierarchy"], ','));
      // The record says whether it trained, so the file can be written back with dropout off.
      if (operation.op == "Dropout" && operation.inputs.size() == 3 && !operation.aten_call.empty())
        graph.mutable_node(n)->mutable_input()->RemoveLast();
    }
  }

  // A hub's cache keeps all of a model's files as links into one folder, so that counts too.
  fs::path external_path(const TensorProto& tensor, const std::string& location) const {
    const fs::path folder = fs::canonical(fs::absolute(path_).parent_path());
    const fs::path named = (folder / location).lexically_normal();
    std::error_code error;
    fs::path real = fs::weakly_canonical(named, error);
    if (fs::path(location).is_absolute() || !is_within(named, folder) ||
        !(is_within(real, folder) || real.parent_path() == fs::canonical(path_).parent_path())) {
      refuse_file(
          path_,
          fmt::format(
              R"(keeps the external data of "{}" in "{}", which is outside the model's folder)",
              tensor.name(), location));
    }
    if (!fs::is_regular_file(real, error))
      refuse_file(path_, fmt::format(R"(keeps the external data of "{}" in "{}", which is missing)",
                                     tensor.name(), location));
    return real;
  }

  void bring_in(TensorProto& tensor, uint64_t usual_length) {
    std::map<std::string, std::string> entries;
    for (const auto& entry : tensor.external_data()) entries[entry.key()] = entry.value();
    const fs::path path = external_path(tensor, entries["location"]);
    const MappedFile data(path);
    uint64_t offset = 0;
    uint64_t length = usual_length;
    if ((entries.contains("offset") && !absl::SimpleAtoi(entries["offset"], &offset)) ||
        (entries.contains("length") && !absl::SimpleAtoi(entries["length"], &length)) ||
        offset > data.bytes().size() || length > data.bytes().size() - offset) {
      refuse_file(path,
                  fmt::format("is truncated: it lacks the external data of \"{}\"", tensor.name()));
    }
    tensor.set_raw_data(data.bytes().data() + offset, length);
    tensor.clear_external_data();
    tensor.clear_data_location();
    file_.has_external_data = true;
  }

  Stored stored(TensorProto& tensor) {
    TensorType type{.shape = {tensor.dims().begin(), tensor.dims().end()}};
    std::string problem;
    try {
      check_shape(type.shape, 0);
      type.dtype = dtype_numbered(tensor.data_type());
    } catch (const ValueError& error) {
      problem = error.what();
    }
    if (tensor.data_location() == TensorProto::EXTERNAL)
      bring_in(tensor, problem.empty() ? type.bytes() : 0);
    if (!problem.empty()) return {nullptr, problem};
    const std::string fields = tensor.has_raw_data() ? "" : bytes_of_fields(tensor, type.dtype);
    const std::string& bytes = tensor.has_raw_data() ? tensor.raw_data() : fields;
    if (std::ssize(bytes) != type.bytes()) {
      refuse_file(path_, fmt::format("is damaged: the tensor \"{}\" is {}, but has {} bytes",
                                     tensor.name(), describe(type), bytes.size()));
    }
    return {std::make_shared<const Array>(
        Array::from_bytes(type.dtype, type.shape, std::as_bytes(std::span(bytes))))};
  }

  Attribute attribute(::onnx::AttributeProto& given) {
    using Proto = ::onnx::AttributeProto;
    if (!given.ref_attr_name().empty()) return Reference{given.ref_attr_name()};
    switch (given.type()) {
      case Proto::INT:
        return int64_t{given.i()};
      case Proto::FLOAT:
        return double{given.f()};
      case Proto::STRING:
        return given.s();
      case Proto::INTS:
        return Shape(given.ints().begin(), given.ints().end());
      case Proto::FLOATS:
        return std::vector<double>(given.floats().begin(), given.floats().end());
      case Proto::STRINGS:
        return std::vector<std::string>(given.strings().begin(), given.strings().end());
      case Proto::TENSOR:
        return stored(*given.mutable_t());
      case Proto::GRAPH:
        return std::make_shared<const Subgraph>(subgraph(*given.mutable_g(), false));
      default:
        return {};
    }
  }

  template <typename Message>
  std::vector<Operation> operations(Message& owner) {
    std::vector<Operation> all;
    for (::onnx::NodeProto& node : *owner.mutable_node()) {
      Operation& operation =
          all.emplace_back(Operation{qualified(node.domain(), node.op_type()),
                                     node.name(),
                                     {node.input().begin(), node.input().end()},
                                     {node.output().begin(), node.output().end()}});
      operation.is_from_pytorch = file_.is_from_pytorch;
      if (operation.name.empty() && node.output_size() > 0) operation.name = node.output(0);
      for (::onnx::AttributeProto& given : *node.mutable_attribute())
        operation.attributes[given.name()] = attribute(given);
    }
    return all;
  }

  static Declared declared(const ::onnx::ValueInfoProto& value) {
    Declared made{.name = value.name()};
    const ::onnx::TypeProto::Tensor& type = value.type().tensor_type();
    try {
      if (!value.type().has_tensor_type())
        throw ValueError("it is a sequence, a map or an optional, and only tensors are supported");
      made.dtype = dtype_numbered(type.elem_type());
    } catch (const ValueError& error) {
      made.problem = error.what();
    }
    if (type.has_shape()) made.shape.emplace();
    for (const auto& dim : type.shape().dim())
      made.shape->push_back({dim.has_dim_value() ? dim.dim_value() : -1, dim.dim_param()});
    return made;
  }

  Subgraph subgraph(::onnx::GraphProto& graph, bool is_main) {
    Subgraph made{.operations = operations(graph)};
    for (const auto& input : graph.input()) made.inputs.push_back(declared(input));
    for (const auto& output : graph.output()) made.outputs.push_back(output.name());
    for (TensorProto& tensor : *graph.mutable_initializer()) {
      const Stored& value = made.initializers.emplace_back(tensor.name(), stored(tensor)).second;
      if (is_main && value.array) drop_data(tensor);
    }
    for (const auto& sparse : graph.sparse_initializer())
      made.initializers.emplace_back(sparse.values().name(),
                                     Stored{nullptr, "sparse tensors are not supported"});
    return made;
  }

  void add_function(::onnx::FunctionProto& given) {
    constexpr int kDefaultsField = 11;
    Function function{.body = {.outputs = {given.output().begin(), given.output().end()},
                               .operations = operations(given)},
                      .opset = opset_of(given, file_.opset)};
    for (const std::string& name : given.input()) function.body.inputs.push_back({.name = name});
    for (auto& fallback : newer_field<::onnx::AttributeProto>(given, kDefaultsField))
      function.defaults[fallback.name()] = attribute(fallback);
    if (!file_.functions.emplace(qualified(given.domain(), given.name()), std::move(function))
             .second)
      refuse_file(path_, fmt::format("overloads the function \"{}\", which is not supported",
                                     given.name()));
  }

  fs::path path_;
  File file_;
};

}  // namespace

DType dtype_numbered(int64_t number) {
  static const std::map<int64_t, DType> kTypes = {
      {TensorProto::BOOL, DType::kBool},         {TensorProto::UINT8, DType::kUInt8},
      {TensorProto::INT8, DType::kInt8},         {TensorProto::UINT16, DType::kUInt16},
      {TensorProto::INT16, DType::kInt16},       {TensorProto::UINT32, DType::kUInt32},
      {TensorProto::INT32, DType::kInt32},       {TensorProto::UINT64, DType::kUInt64},
      {TensorProto::INT64, DType::kInt64},       {TensorProto::FLOAT16, DType::kFloat16},
      {TensorProto::BFLOAT16, DType::kBFloat16}, {TensorProto::FLOAT, DType::kFloat32},
      {TensorProto::DOUBLE, DType::kFloat64}};
  if (kTypes.contains(number)) return kTypes.at(number);
  if (number == TensorProto::STRING) throw ValueError("strings are not supported");
  throw ValueError(
      fmt::format("ONNX's element type {} is not supported. Bools, integers of 8 to 64 bits and "
                  "floats of 16 to 64 bits are",
                  number));
}

File read_file(const fs::path& path) { return Reader(path).run(); }

void add_copies(File& file, const std::vector<Copy>& copies) {
  // From this version on, an initialiser need not be an input too.
  constexpr int64_t kLeastIrVersion = 4;
  if (copies.empty()) return;
  ::onnx::ModelProto model;
  model.ParseFromString(file.skeleton);
  model.set_ir_version(std::max<int64_t>(model.ir_version(), kLeastIrVersion));
  ::onnx::GraphProto& graph = *model.mutable_graph();
  auto& initializers = file.graph.initializers;
  // Sparse initialisers come after those of the message, whose places they must not take.
  auto sparse = decltype(file.graph.initializers)(initializers.begin() + graph.initializer_size(),
                                                  initializers.end());
  initializers.resize(graph.initializer_size());
  std::map<std::string, int> places;
  for (int i = 0; i < graph.initializer_size(); ++i) places[initializers[i].first] = i;
  std::set<std::string> replaced;
  for (const auto& [name, source, reads] : copies) {
    if (!places.emplace(name, graph.initializer_size()).second)
      throw ValueError(fmt::format("two tensors would have the name \"{}\"", name));
    initializers.emplace_back(name, Stored(initializers[places.at(source)].second));
    TensorProto tensor = graph.initializer(places.at(source));
    tensor.set_name(name);
    *graph.add_initializer() = std::move(tensor);
    if (reads.empty()) replaced.insert(name);
    for (const auto& [operation, slot] : reads) {
      file.graph.operations[operation].inputs[slot] = name;
      graph.mutable_node(static_cast<int>(operation))->set_input(static_cast<int>(slot), name);
    }
  }
  initializers.insert(initializers.end(), sparse.begin(), sparse.end());
  std::erase_if(file.graph.operations, [&](const Operation& operation) {
    return operation.outputs.size() == 1 && replaced.contains(operation.outputs[0]);
  });
  const auto is_replaced = [&](const ::onnx::NodeProto& node) {
    return node.output_size() == 1 && replaced.contains(node.output(0));
  };
  auto& nodes = *graph.mutable_node();
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), is_replaced), nodes.end());
  file.skeleton = model.SerializeAsString();
}

void write_file(const File& file, const fs::path& path, const Arrays& values) {
  constexpr size_t kSmallestExternal = 1024;
  ::onnx::ModelProto model;
  model.ParseFromString(file.skeleton);
  std::deque<Array> converted;
  std::vector<std::pair<TensorProto*, std::string_view>> contents;
  size_t total = file.skeleton.size();
  for (int i = 0; i < model.graph().initializer_size(); ++i) {
    const auto& [name, stored] = file.graph.initializers[i];
    const Array* array = stored.array.get();
    if (array == nullptr) continue;
    const Tie tie = file.ties.contains(name) ? file.ties.at(name) : Tie{name};
    if (const auto given = values.find(tie.source); given != values.end()) {
      const Array* value = &given->second;
      if (tie.is_transposed && value->shape().size() == 2)
        value = &converted.emplace_back(transposed(*value));
      if (value->shape() != array->shape()) {
        throw ValueError(fmt::format("\"{}\" has shape {}, but the file's has {}", name,
                                     to_string(value->shape()), to_string(array->shape())));
      }
      array = value->dtype() == array->dtype()
                  ? value
                  : &converted.emplace_back(value->cast(array->dtype()));
    }
    contents.emplace_back(model.mutable_graph()->mutable_initializer(i), as_text(array->bytes()));
    total += array->bytes().size();
  }
  const bool is_external = file.has_external_data || total > INT_MAX / 2;
  const std::string location = path.filename().string() + ".data";
  std::vector<std::string_view> parts;
  size_t offset = 0;
  for (const auto& [tensor, bytes] : contents) {
    if (!is_external || bytes.size() < kSmallestExternal) {
      tensor->set_raw_data(bytes.data(), bytes.size());
      continue;
    }
    tensor->set_data_location(TensorProto::EXTERNAL);
    const std::map<std::string, std::string> entries = {{"location", location},
                                                        {"offset", std::to_string(offset)},
                                                        {"length", std::to_string(bytes.size())}};
    for (const auto& [key, value] : entries) {
      ::onnx::StringStringEntryProto& entry = *tensor->add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    parts.push_back(bytes);
    offset += bytes.size();
  }
  if (model.ByteSizeLong() > INT_MAX)
    throw ValueError("the model's nodes are past ONNX's limit of 2 GiB");
  if (!parts.empty()) write_atomically(path.parent_path() / location, parts);
  write_atomically(path, model.SerializeAsString());
}

}  // namespace shardwright::internal::onnx
