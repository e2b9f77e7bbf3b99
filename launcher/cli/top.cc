// `top`: a run's workers, redrawn until it ends.
#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <iostream>

#include "core/base/units.h"
#include "launcher/cli/commands.h"
#include "launcher/cli/live_run.h"
#include "launcher/os/signals.h"
#include "launcher/run/run_status.h"

namespace shardwright::internal {
namespace {

using Lines = std::vector<std::string>;

constexpr int kBarCells = 16;
constexpr int kRedrawMs = 500;

struct BarSegment {
  const char* field;
  const char* cell;
  const char* colour;
  const char* name;
};

constexpr std::array<BarSegment, 3> kBarSegments = {
    {{"compute_ms", "█", "32", "compute"},
     {"data_wait_ms", "▒", "34", "data"},
     {"comm_wait_ms", "░", "33", "waiting for others"}}};

double busy_ms(const Json& worker) {
  return worker.at("compute_ms").get<double>() + worker.at("data_wait_ms").get<double>();
}

class StatusFrame {
 public:
  StatusFrame(const Json& status, bool coloured) : status_(status), coloured_(coloured) {
    for (const Json& worker : status.at("workers")) {
      workers_.push_back(&worker);
      longest_ms_ =
          std::max(longest_ms_, busy_ms(worker) + worker.at("comm_wait_ms").get<double>());
      host_width_ =
          std::clamp<size_t>(worker.at("host").get<std::string>().size(), host_width_, 20);
    }
  }

  Lines draw(size_t height) {
    Lines lines = {printable(status_.at("job"))};
    for (const auto line : absl::StrSplit(headline(status_), '\n'))
      lines.push_back(paint(std::string(line), "1"));
    lines.insert(lines.end(),
                 {progress(), "",
                  paint(cells(" ", "rank", "host", "step", "compute", "wait", "data",
                              fmt::format("{:{}}", "last step", kBarCells), "memory", "now"),
                        "7")});
    const size_t room = std::max(height, lines.size() + 3) - lines.size() - 2;
    const bool crowded = workers_.size() > room;
    if (crowded) {
      std::ranges::stable_sort(workers_, std::greater(), [&](const Json* worker) {
        return std::tuple(is_silent(*worker), is_straggler(*worker), busy_ms(*worker));
      });
    }
    for (size_t i = 0; i < std::min(room, workers_.size()); ++i) lines.push_back(row(*workers_[i]));
    lines.push_back(crowded ? fmt::format("  the slowest {} of {} ranks", room, workers_.size())
                            : "");
    std::string legend = "  Times in ms. ";
    for (const BarSegment& segment : kBarSegments)
      legend += fmt::format(" {} {} ", paint(segment.cell, segment.colour), segment.name);
    lines.push_back(legend + (coloured_ ? "  q quits" : ""));
    return lines;
  }

 private:
  std::string paint(const std::string& text, const char* code) const {
    return coloured_ ? fmt::format("\033[{}m{}\033[m", code, text) : text;
  }

  template <typename... Rest>
  std::string cells(const char* mark, const std::string& rank, const std::string& host,
                    const Rest&... rest) const {
    return fmt::format("{}{:>4} {:{}.{}} ", mark, rank, host, host_width_, host_width_) +
           fmt::format("{:>6} {:>8} {:>7} {:>6}  {} {:>10}  {}", rest...);
  }

  bool is_straggler(const Json& worker) const {
    return status_.value("straggler", Json()) == worker.at("rank");
  }

  std::string progress() const {
    const Json checkpoint = status_.value("checkpoint_step", Json());
    std::string text = fmt::format(
        "{}, {} restart(s)",
        checkpoint.is_null() ? "no checkpoint yet" : "saved at step " + checkpoint.dump(),
        status_.value("restarts", 0));
    if (const Json& metrics = status_.at("metrics"); !metrics.is_null()) {
      const double step_ms = metrics.at("step_ms");
      text += fmt::format(", gradient norm {:.3g}, {:.1f} ms a step",
                          metrics.at("grad_norm").get<double>(), step_ms);
      if (!status_.at("steps").is_null()) {
        const double left = status_.at("steps").get<double>() - status_.at("step").get<double>();
        text += fmt::format(", {} left", show_duration(left * step_ms / 1000));
      }
    }
    return text;
  }

  std::string bar(const Json& worker) const {
    std::string text;
    double ms = 0;
    int drawn = 0;
    for (const BarSegment& segment : kBarSegments) {
      ms += worker.at(segment.field).get<double>();
      std::string run;
      for (; drawn < std::lround(ms / longest_ms_ * kBarCells); ++drawn) run += segment.cell;
      text += paint(run, segment.colour);
    }
    return text + std::string(std::max(kBarCells - drawn, 0), ' ');
  }

  std::string row(const Json& worker) const {
    const auto time = [&](const char* key) {
      return fmt::format("{:.1f}", worker.at(key).get<double>());
    };
    std::string now =
        is_live_state(status_.at("state").get<std::string>()) ? activity_of(worker) : "";
    if (is_silent(worker)) now = paint(now, "1;31");
    if (is_straggler(worker)) now = paint("straggler", "1;31") + " " + now;
    return cells(is_silent(worker)      ? "?"
                 : is_straggler(worker) ? ">"
                                        : " ",
                 worker.at("rank").dump(), printable(worker.at("host")),
                 worker.value("step", status_.at("step")).dump(), time("compute_ms"),
                 time("comm_wait_ms"), time("data_wait_ms"), bar(worker),
                 show_bytes(worker.value("resident_bytes", 0.0)), now);
  }

  const Json& status_;
  bool coloured_;
  std::vector<const Json*> workers_;
  double longest_ms_ = 1e-9;
  size_t host_width_ = 4;
};

// The terminal's other screen, with no cursor, no wrapping, and keys that need no Enter.
class Screen {
 public:
  Screen() : has_keys_(tcgetattr(STDIN_FILENO, &before_) == 0) {
    termios raw = before_;
    raw.c_lflag &= ~(ICANON | ECHO);
    if (has_keys_) tcsetattr(STDIN_FILENO, TCSANOW, &raw);
    std::cout << "\033[?1049h\033[?25l\033[?7l";
  }
  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen() {
    std::cout << "\033[?7h\033[?25h\033[?1049l" << std::flush;
    if (has_keys_) tcsetattr(STDIN_FILENO, TCSANOW, &before_);
  }

  static void show(const Json& status) {
    winsize size = {};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    std::string text = "\033[H";
    for (const std::string& line :
         StatusFrame(status, true).draw(size.ws_row > 0 ? size.ws_row : 24))
      text += "\033[K" + line + "\n";
    text.pop_back();
    std::cout << text << "\033[J" << std::flush;
  }

  // Waits until the next redraw. Returns false if the user has asked to leave.
  bool wait() const {
    pollfd keys = {has_keys_ ? STDIN_FILENO : -1, POLLIN, 0};
    char key = 0;
    if (poll(&keys, 1, kRedrawMs) > 0 && read(STDIN_FILENO, &key, 1) <= 0) return false;
    return key != 'q' && key != 'Q' && !interrupted_;
  }

 private:
  termios before_ = {};
  bool has_keys_;
  std::atomic<bool> interrupted_ = false;
  SignalWatch signals_{{SIGINT, SIGTERM, SIGHUP},
                       [this](int /*signal*/, pid_t /*sender*/) { interrupted_ = true; }};
};

}  // namespace

int top_command(const std::filesystem::path& out) {
  if (isatty(STDOUT_FILENO) == 1) {
    const Screen screen;
    for (bool live = true; live;) {
      with_status(out, [&](const Json& status) {
        live = is_live_state(status.at("state").get<std::string>());
        Screen::show(status);
      });
      if (live && !screen.wait()) return kExitDone;
    }
  }
  with_status(out, [](const Json& status) {
    for (const std::string& line : StatusFrame(status, false).draw(SIZE_MAX))
      std::cout << line << '\n';
  });
  return kExitDone;
}

}  // namespace shardwright::internal
