#include "launcher/cli/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>

#include "core/base/units.h"

namespace shardwright::internal {
namespace {

constexpr std::chrono::milliseconds kTerminalInterval(100);
constexpr std::chrono::milliseconds kFileInterval(5000);
constexpr int64_t kStepsInMean = 20;

}  // namespace

Progress::Progress(int64_t steps, const char* unit, bool direct)
    : steps_(steps), unit_(unit), terminal_(direct && isatty(STDOUT_FILENO) == 1) {}

Progress::~Progress() {
  if (!unprinted_.empty()) print();
  if (terminal_ && mean_step_ms_ > 0) std::cout << std::endl;
}

void Progress::show(const Metrics& metrics) {
  // The second step replaces the first, which also touched every page for the first time.
  const auto weight = static_cast<double>(std::clamp<int64_t>(shown_++, 1, kStepsInMean));
  mean_step_ms_ += (metrics.step_ms - mean_step_ms_) / weight;
  const double seconds_left = static_cast<double>(steps_ - metrics.step) * mean_step_ms_ / 1000;
  unprinted_ = fmt::format("step {:>{}}/{}  loss {:.4f}  {:.0f} {}/s  {} left", metrics.step,
                           std::to_string(steps_).size(), steps_, metrics.loss,
                           metrics.tokens_per_s * metrics.step_ms / mean_step_ms_, unit_,
                           show_duration(seconds_left));
  if (std::chrono::steady_clock::now() >= next_print_) print();
}

void Progress::show_validation(int64_t step, double loss) const {
  std::cout << fmt::format("{}After step {}: validation loss {:.4f}, perplexity {:.2f}\n",
                           terminal_ ? "\r\033[K" : "", step, loss, std::exp(loss))
            << std::flush;
}

void Progress::print() {
  std::cout << (terminal_ ? "\r" + unprinted_ + "\033[K" : unprinted_ + "\n") << std::flush;
  unprinted_.clear();
  next_print_ = std::chrono::steady_clock::now() + (terminal_ ? kTerminalInterval : kFileInterval);
}

}  // namespace shardwright::internal
