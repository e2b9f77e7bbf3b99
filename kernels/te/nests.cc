// From statements to the nests that the back ends emit. A stage that the user left alone goes to
// the templates, as a graph's nodes do.
#include <algorithm>

#include "kernels/schedule/fold.h"
#include "kernels/schedule/phases.h"
#include "kernels/te/statements.h"

namespace shardwright::internal::te {
namespace {

using codegen::Memory;
using codegen::Nest;
using codegen::Space;
using Kind = StageStatement::Kind;

View view_of(const StageBuffer& buffer) {
  return {0, buffer.dtype, 0, buffer.shape, buffer.strides};
}

class NestMaker {
 public:
  // `globals` has a memory for each buffer, which serves those that outlast a launch.
  NestMaker(const Placement& placement, const StageLaunch& launch,
            const std::vector<Memory>& globals, DeviceKind device)
      : placement_(placement),
        launch_(launch),
        is_cuda_(device == DeviceKind::kCuda),
        writer_(lasting(globals), is_cuda_),
        pool_(writer_.pool()) {
    for (const int number : launch.root->loops) {
      const Loop& loop = placement.loops[number];
      if (loop.annotation.kind == LoopKind::kBlock) blocks_.push_back(number);
      if (loop.annotation.kind == LoopKind::kThread && is_cuda_)
        threads_[loop.annotation.thread_axis] = {loop.extent, 0};
    }
    for (auto& [axis, digit] : threads_)
      digit.stride = std::exchange(thread_count_, thread_count_ * digit.extent);
  }

  Nest run() {
    const int64_t blocks = enter_grid();
    write(launch_.body);
    Nest nest = writer_.finish();
    nest.pattern = "scheduled";
    nest.blocks = blocks;
    nest.threads = thread_count_;
    return nest;
  }

 private:
  struct Digit {
    int64_t extent = 1;
    int64_t stride = 1;
  };

  std::vector<Memory> lasting(const std::vector<Memory>& globals) {
    std::vector<Memory> memories;
    for (int buffer = 0; buffer < std::ssize(globals); ++buffer) {
      if (globals[buffer].space >= Space::kShared) continue;
      memories_[buffer] = static_cast<int>(memories.size());
      memories.push_back(globals[buffer]);
    }
    return memories;
  }

  int digit_of(int whole, Digit digit) {
    return pool_.apply(Code::kMod, {pool_.apply(Code::kDiv, {whole, pool_.integer(digit.stride)}),
                                    pool_.integer(digit.extent)});
  }
  int thread() { return pool_.variable(codegen::kThreadVariable, {0, thread_count_ - 1}); }

  // On a GPU, a kernel that binds nothing gives each thread a step of its outer loops.
  int64_t enter_grid() {
    constexpr int64_t kUsualThreads = 128;
    const bool spreads = is_cuda_ && blocks_.empty() && threads_.empty();
    for (const int number : spreads ? launch_.root->loops : std::vector<int>()) {
      if (placement_.loops[number].reduces ||
          placement_.loops[number].annotation.kind != LoopKind::kSerial)
        break;
      blocks_.push_back(number);
      if (std::ranges::count(placement_.stages, number, &PlacedStage::host_loop) > 0) break;
    }
    int64_t steps = 1;
    for (const int number : blocks_) steps *= placement_.loops[number].extent;
    if (spreads) thread_count_ = std::min(steps, kUsualThreads);
    const int64_t blocks = spreads ? codegen::divide_up(steps, thread_count_) : steps;
    int step = pool_.variable(codegen::kBlockVariable, {0, blocks - 1});
    if (spreads) step = pool_.multiply_add(step, thread_count_, thread());
    writer_.begin_if(pool_.apply(Code::kLess, {step, pool_.integer(steps)}));
    for (const int number : blocks_) {
      steps /= placement_.loops[number].extent;
      steps_[number] = digit_of(step, {placement_.loops[number].extent, steps});
    }
    for (int number = 0; number < std::ssize(placement_.loops); ++number) {
      const auto bound = threads_.find(placement_.loops[number].annotation.thread_axis);
      if (bound != threads_.end()) steps_[number] = digit_of(thread(), bound->second);
    }
    for (const auto& entry : steps_) spread_.insert(entry.first);
    return blocks;
  }

  int offset_of(const Term& element) {
    const StageBuffer& buffer = placement_.buffers[element.integer];
    int offset = pool_.integer(0);
    for (size_t d = 0; d < element.args.size(); ++d) {
      if (buffer.shape[d] == 1) continue;
      offset = pool_.multiply_add(
          pool_.apply(Code::kSub, {value(element.args[d]), value(buffer.starts[d])}),
          buffer.strides[d], offset);
    }
    return offset;
  }

  int value(int number) {
    if (const auto known = values_.find(number); known != values_.end()) return known->second;
    Term term = placement_.pool[number];
    if (term.code == Code::kIndex) return steps_.at(static_cast<int>(term.integer));
    if (term.code != Code::kLoad) {
      for (int& arg : term.args) arg = value(arg);
      return values_[number] = pool_.add(term);
    }
    const auto buffer = static_cast<int>(term.integer);
    const bool changes = placement_.buffers[buffer].space >= Space::kShared ||
                         std::ranges::count(launch_.root->buffers, buffer) > 0;
    const int offset = offset_of(term);
    return values_[number] = changes ? writer_.read(memories_.at(buffer), offset)
                                     : writer_.load(memories_.at(buffer), offset);
  }

  std::vector<int> values(const std::vector<int>& terms) {
    std::vector<int> made;
    for (const int term : terms) made.push_back(value(term));
    return made;
  }

  void store(const std::vector<int>& targets, const std::vector<int>& made) {
    for (size_t k = 0; k < targets.size(); ++k) {
      const Term& target = placement_.pool[targets[k]];
      writer_.write(memories_.at(static_cast<int>(target.integer)), offset_of(target), made[k]);
    }
  }

  void write_loop(const StageStatement& statement) {
    const Loop& loop = placement_.loops[statement.number];
    if (spread_.contains(statement.number)) return write(statement.body);
    if (loop.annotation.kind != LoopKind::kUnrolled) {
      steps_[statement.number] =
          writer_.begin_loop(pool_.integer(loop.extent), loop.annotation.kind == LoopKind::kVector);
      return write(statement.body);
    }
    for (int64_t step = 0; step < loop.extent; ++step) {
      steps_[statement.number] = pool_.integer(step);
      write(statement.body);
    }
  }

  void fold(const StageStatement& statement) {
    const Digit digit = threads_.at(placement_.loops[statement.number].annotation.thread_axis);
    std::vector<codegen::Partial> partials = {
        {values(statement.targets), statement.folding.combiner, statement.folding.reducer}};
    if (digit.stride == 1 &&
        (digit.extent == codegen::kWarpSize ||
         (digit.extent == thread_count_ && digit.extent % codegen::kWarpSize == 0))) {
      codegen::fold_threads(writer_, partials, steps_.at(statement.number), digit.extent);
    } else {
      codegen::fold_any_threads(writer_, partials[0], digit.extent, digit.stride, thread_count_);
    }
    store(statement.targets, partials[0].values);
  }

  // The copies of an unrolled loop share one.
  void allocate(int number) {
    const StageBuffer& buffer = placement_.buffers[number];
    if (!memories_.contains(number))
      memories_[number] = writer_.add_memory(threads_.empty() ? Space::kPrivate : buffer.space,
                                             buffer.dtype, element_count(buffer.shape));
  }

  void write(const Statements& statements) {
    const size_t depth = writer_.depth();
    for (const StageStatement& statement : statements) {
      values_.clear();
      if (statement.kind == Kind::kLoop) write_loop(statement);
      if (statement.kind == Kind::kAllocate) allocate(statement.number);
      if (statement.kind == Kind::kAssign) store(statement.targets, values(statement.values));
      if (statement.kind == Kind::kFold) fold(statement);
      if (statement.kind == Kind::kBarrier) writer_.barrier();
      if (statement.kind == Kind::kIf && pool_.constant(value(statement.number)) != 0) {
        writer_.begin_if(value(statement.number));
        write(statement.body);
      }
      writer_.end_to(depth);
    }
  }

  const Placement& placement_;
  const StageLaunch& launch_;
  bool is_cuda_;
  std::map<int, int> memories_;  // By buffer.
  codegen::NestWriter writer_;
  TermPool& pool_;
  std::vector<int> blocks_;
  std::map<std::string, Digit> threads_;
  int64_t thread_count_ = 1;
  std::set<int> spread_;       // The loops whose step a thread has from the start.
  std::map<int, int> steps_;   // By loop.
  std::map<int, int> values_;  // By term, within one statement.
};

// A stage as a call of its own, each of whose views has a buffer's number.
class PlainCall {
 public:
  PlainCall(const Placement& placement, const PlacedStage& placed)
      : placement_(placement), placed_(placed) {}

  Call run() {
    const Operation& op = *placed_.stage->op;
    for (const int loop : placed_.loops) {
      add({.code = Code::kIndex, .integer = std::ssize(call_.body.extents)});
      call_.body.extents.push_back(placement_.loops[loop].extent);
    }
    TermList values;
    for (const int term : placed_.values) values.push_back(value(term));
    for (size_t k = 0; k < values.size(); ++k) {
      const int total = op.reduce_axes.empty() ? values[k] : add(op.reduction(k, values));
      Store& store =
          call_.body.stores.emplace_back(Store{{}, add({Code::kCast, op.dtypes[k], {total}})});
      for (int d = 0; d < std::ssize(op.shape); ++d) store.at.push_back(d);
      call_.outputs.push_back(view(placed_.buffers[k]));
    }
    return std::move(call_);
  }

 private:
  View view(int buffer) const {
    View made = view_of(placement_.buffers[buffer]);
    made.buffer = buffer;
    return made;
  }

  int add(Term term) {
    call_.body.terms.push_back(std::move(term));
    return static_cast<int>(call_.body.terms.size()) - 1;
  }

  int value(int number) {
    if (const auto known = values_.find(number); known != values_.end()) return known->second;
    Term term = placement_.pool[number];
    if (term.code == Code::kIndex) return static_cast<int>(term.integer) - placed_.loops[0];
    for (int& arg : term.args) arg = value(arg);
    if (term.code == Code::kLoad) {
      const auto buffer = static_cast<int>(term.integer);
      for (size_t d = 0; d < term.args.size(); ++d)
        term.args[d] = add({.code = Code::kSub,
                            .args = {term.args[d], value(placement_.buffers[buffer].starts[d])}});
      term.integer = std::ranges::find(call_.inputs, buffer, &View::buffer) - call_.inputs.begin();
      if (term.integer == std::ssize(call_.inputs)) call_.inputs.push_back(view(buffer));
    }
    return values_[number] = add(std::move(term));
  }

  const Placement& placement_;
  const PlacedStage& placed_;
  Call call_;
  std::map<int, int> values_;
};

}  // namespace

Call make_call(const Placement& placement, const std::vector<StageLaunch>& launches,
               DeviceKind device) {
  Call call{.name = launches.back().root->stage->op->name};
  std::vector<Memory> globals;
  for (const StageBuffer& buffer : placement.buffers) {
    const int64_t bytes = reach(view_of(buffer));
    const bool is_temporary = buffer.space == Space::kWorkspace;
    globals.push_back({buffer.space, buffer.dtype, bytes / size_of(buffer.dtype),
                       is_temporary ? call.workspace_bytes : buffer.place, codegen::kWidestAccess});
    if (is_temporary)
      call.workspace_bytes += codegen::divide_up(bytes, kBufferAlignment) * kBufferAlignment;
    if (buffer.space <= Space::kOutput)
      (buffer.space == Space::kInput ? call.inputs : call.outputs).push_back(view_of(buffer));
  }
  const int64_t temporaries = call.workspace_bytes;
  std::vector<Nest> nests;
  for (const StageLaunch& launch : launches) {
    if (element_count(launch.root->stage->op->shape) == 0) continue;
    if (launch.is_scheduled) {
      nests.push_back(NestMaker(placement, launch, globals, device).run());
      continue;
    }
    const Call plain = PlainCall(placement, *launch.root).run();
    const codegen::ScheduledCall scheduled = codegen::schedule_call(plain, device);
    std::vector<Memory> memories = scheduled.memories;
    for (Memory& memory : memories) {
      if (memory.space == Space::kWorkspace) {
        memory.place += temporaries;
      } else {
        memory =
            globals[(memory.space == Space::kInput ? plain.inputs : plain.outputs)[memory.place]
                        .buffer];
      }
    }
    call.workspace_bytes = std::max(call.workspace_bytes, temporaries + scheduled.workspace_bytes);
    for (const codegen::KernelPhase& phase : scheduled.phases)
      nests.push_back(codegen::lower(phase, memories, device));
  }
  call.nests = std::make_shared<const std::vector<Nest>>(std::move(nests));
  return call;
}

}  // namespace shardwright::internal::te
