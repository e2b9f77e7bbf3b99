// A plan as one page, with no script and nothing to fetch.
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/units.h"
#include "parallel/explain/summary.h"
#include "parallel/spmd/partition.h"

namespace shardwright::internal {
namespace {

constexpr double kLeft = 84;
constexpr double kWidth = 1080;
constexpr double kRowHeight = 22;
constexpr int kMostLanes = 32;
constexpr size_t kMostNodes = 400;

// The table of nodes is wrapped here and not by the browser, since the arcs beside it need the
// height of each row. These are its columns' widths in characters, which together fit the page.
constexpr std::array<size_t, 7> kColumnWidths = {34, 6, 16, 5, 28, 18, 30};
constexpr double kLineHeight = 18;

constexpr std::array<std::string_view, 5> kColours = {"#3b75af", "#8d69b8", "#519e3e", "#ef8636",
                                                      "#9a9a9a"};
constexpr std::array<std::string_view, 4> kTaskKinds = {"forward", "before and after the loop",
                                                        "backward", "weight gradients"};

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Shardwright plan</title><style>
body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.3em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin-top: 1.8em }
table { border-collapse: collapse; display: inline-table; vertical-align: top; margin: 0 3em 1em 0 }
th, td { text-align: left; padding: 1px 1.2em 1px 0; vertical-align: top; overflow-wrap: anywhere } th { border-bottom: 1px solid #bbb }
td:not(:first-child):not(:last-child) { white-space: nowrap }
#head th { border: 0; white-space: nowrap } #head { font-size: 1.1em } p { overflow-wrap: anywhere }
svg { width: 100%; height: auto } svg text { font-size: 11px; white-space: pre }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1.2em }
.wide { overflow-x: auto } #graph { display: flex; align-items: flex-start }
#graph svg { width: 120px; flex: none } #graph table { margin: 0 } #graph tr:nth-child(even) { background: #f5f5f5 }
#graph td, #graph th { padding: 0 1em 0 0; border: 0; font: 11px/18px monospace; white-space: nowrap } #graph th { font-weight: bold }
pre { background: #f5f5f5; padding: 1em; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 12px }
</style>
)";

std::string escaped(const std::string& text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

// The cells are HTML, and the first row is the heading.
std::string table_of_markup(const std::vector<Row>& rows) {
  std::string html = "<table>";
  for (const Row& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row)
      html += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", cell);
    html += "</tr>\n";
  }
  return html + "</table>\n";
}

std::string table(std::vector<Row> rows) {
  for (Row& row : rows) std::ranges::transform(row, row.begin(), escaped);
  return table_of_markup(rows);
}

// Breaks text into lines of at most `width` bytes: after a comma, a space or a dot where there is
// one, and never within a UTF-8 character.
Row wrapped(std::string_view text, size_t width) {
  Row lines;
  while (text.size() > width) {
    size_t end = text.rfind(", ", width - 2);
    end = end != std::string_view::npos ? end + 1 : text.find_last_of(" .", width - 1);
    end = end != std::string_view::npos ? end + 1 : width;
    while (end > 1 && (static_cast<unsigned char>(text[end]) & 0xC0) == 0x80) --end;
    lines.emplace_back(text.substr(0, end));
    text.remove_prefix(end);
  }
  lines.emplace_back(text);
  return lines;
}

// Turns the cells of a row of nodes into wrapped HTML, and returns the row's height.
double wrap_cells(Row& row) {
  size_t most = 1;
  for (size_t column = 0; column < row.size(); ++column) {
    Row lines = wrapped(row[column], kColumnWidths[column]);
    std::ranges::transform(lines, lines.begin(), escaped);
    row[column] = fmt::to_string(fmt::join(lines, "<br>"));
    most = std::max(most, lines.size());
  }
  return static_cast<double>(most) * kLineHeight;
}

std::string legend(std::span<const std::string_view> names) {
  std::string html = "<p>";
  for (size_t i = 0; i < names.size(); ++i)
    html +=
        fmt::format(R"(<span class="key" style="background:{}"></span>{})", kColours[i], names[i]);
  return html + "</p>\n";
}

std::string label(double x, double y, std::string_view anchor, const std::string& text,
                  std::string_view colour = "#222") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="{}">{}</text>)", x, y,
                     anchor, colour, escaped(text));
}

class Page {
 public:
  explicit Page(const PlanSummary& summary)
      : summary_(summary),
        why_(summary.explanation),
        planned_(PlanAccess::get(why_.plan)),
        data_(*planned_.data) {
    for (const TimedTask& task : why_.timeline) end_ = std::max(end_, task.end);
  }

  std::string write() const {
    std::string html = fmt::format("{}<h1>The plan for {}</h1>\n<table id=\"head\">", kHead,
                                   escaped(summary_.model));
    for (const Row& row : summary_.head_rows())
      html += fmt::format("<tr><th>{}</th><td>{}</td></tr>\n", row[0], escaped(row[1]));
    html += "</table>\n";
    for (const std::string& notice : notices_of(planned_))
      html += fmt::format("<p>{}</p>\n", escaped(notice));
    if (!summary_.slow_paths.empty()) html += "<h2>Slow paths</h2>\n";
    for (const SlowPath& path : summary_.slow_paths)
      html += fmt::format("<p>{}</p>\n", escaped(path.to_string()));
    html += "<h2>Time and memory</h2>\n" + table(why_.time_rows()) + table(why_.memory_rows());
    if (why_.search != nullptr) {
      html += fmt::format("<h2>Runners-up</h2>\n{}<p>{}</p>\n", table(why_.rival_rows()),
                          escaped(why_.search_summary()));
    }
    return html + "<h2>Pipeline timeline</h2>\n" + legend(kTaskKinds) + timeline() +
           "<h2>Memory over time</h2>\n" + legend(kMemoryKinds) + memory() +
           "<h2>Sharded graph</h2>\n" + graph() + "<h2>As marks</h2>\n<pre>" +
           escaped(why_.plan.marks()) + "</pre></html>\n";
  }

 private:
  double x_of(double seconds) const { return kLeft + kWidth * seconds / end_; }
  const Program& program_of(int stage) const { return data_.program_of(stage * data_.stage_ranks); }

  // Makes an SVG of `body`, and adds a time axis below `height`.
  std::string chart(std::string_view id, double height, std::string body) const {
    constexpr int kTicks = 5;
    for (int tick = 0; tick <= kTicks; ++tick) {
      const double seconds = end_ * tick / kTicks;
      body += label(x_of(seconds), height + 14, tick == kTicks ? "end" : "middle",
                    tick == 0 ? "0" : show_seconds(seconds));
    }
    return fmt::format(
        "<svg id=\"{0}\" role=\"img\" aria-label=\"{0}\" viewBox=\"0 0 {1} {2}\">{3}</svg>\n", id,
        kLeft + kWidth + 4, height + 20, body);
  }

  // Returns a task's index in kTaskKinds. Under the zero-bubble schedule, a micro-batch has one
  // backward task for each virtual stage, and any further ones compute weight gradients.
  size_t kind_of(Phase phase, int backward_before) const {
    if (phase != Phase::kBackward) return phase == Phase::kForward ? 0 : 1;
    const PlanOptions& options = planned_.options;
    return options.pipeline_schedule == PipelineSchedule::kZeroBubble &&
                   backward_before >= std::max(options.virtual_stages, 1)
               ? 3
               : 2;
  }

  std::string timeline() const {
    const auto stages = static_cast<int>(data_.stages.size());
    const int skip = (stages + kMostLanes - 1) / kMostLanes;
    std::array<std::string, kTaskKinds.size()> paths;
    std::string labels;
    std::map<std::pair<int, int>, int> backward;
    const auto top_of = [&](int stage) {
      const int lane = stage / skip;
      return lane * kRowHeight;
    };
    for (const TimedTask& task : why_.timeline) {
      if (task.stage % skip != 0) continue;
      const Program& program = program_of(task.stage);
      const Entry& entry = program.order[task.entry];
      const Phase phase = program.tasks[entry.task].phase;
      const size_t kind = kind_of(
          phase, phase == Phase::kBackward ? backward[{task.stage, entry.micro_batch}]++ : 0);
      const double width = x_of(task.end) - x_of(task.begin);
      const double drawn = width > 3 ? width - 0.6 : width;
      paths[kind] += fmt::format("M{:.2f} {}h{:.2f}v{}h{:.2f}z", x_of(task.begin),
                                 top_of(task.stage), drawn, kRowHeight - 3, -drawn);
      if (width > 15 && ScheduleSlot{phase}.in_loop())
        labels += label(x_of(task.begin) + width / 2, top_of(task.stage) + 13, "middle",
                        std::to_string(entry.micro_batch), "#fff");
    }
    for (int s = 0; s < stages; s += skip)
      labels +=
          label(kLeft - 6, top_of(s) + 13, "end", fmt::format("rank {}", s * data_.stage_ranks));
    std::string body;
    for (size_t kind = 0; kind < paths.size(); ++kind)
      body += fmt::format(R"(<path fill="{}" d="{}"/>)", kColours[kind], paths[kind]);
    return chart("timeline", top_of(stages - 1) + kRowHeight, body + labels);
  }

  // The fullest rank's memory, with each task drawn at the most that it holds. Lines mark its
  // arena, its need with the reserve, and the device's capacity.
  std::string memory() const {
    constexpr double kHeight = 240;
    constexpr double kMargin = 22;
    const auto arena = static_cast<double>(std::max<int64_t>(why_.memory.arena_bytes, 1));
    const double needed = arena + static_cast<double>(summary_.reserve);
    const auto capacity = static_cast<double>(summary_.capacity);
    // A capacity far above the need would flatten the chart, so it is then drawn out of scale.
    const bool is_to_scale = capacity <= 4 * needed;
    const double top = is_to_scale ? std::max(capacity, needed) : 1.25 * needed;
    const auto y_of = [&](double bytes) { return kHeight - (kHeight - kMargin) * bytes / top; };
    std::string body;
    for (size_t kind = kMemoryKinds.size(); kind-- > 0;) {
      std::string path = fmt::format("M{} {}", kLeft, kHeight);
      for (const TimedTask& task : why_.timeline) {
        if (task.stage != why_.memory.stage) continue;
        const BytesByKind& bytes = why_.memory.by_entry[task.entry];
        const int64_t below = std::accumulate(bytes.begin(), bytes.begin() + kind + 1, int64_t{0});
        path += fmt::format("H{:.2f}V{:.1f}", x_of(task.begin), y_of(static_cast<double>(below)));
      }
      body += fmt::format(R"(<path fill="{}" d="{}H{}V{}z"/>)", kColours[kind], path,
                          kLeft + kWidth, kHeight);
    }
    // The lines may nearly coincide, so their labels are in a row above them, in their colours.
    const auto add_line = [&](double bytes, double along, const std::string& text,
                              std::string_view colour) {
      body += fmt::format(R"(<path stroke="{}" stroke-dasharray="4" d="M{} {:.1f}h{}"/>)", colour,
                          kLeft, y_of(bytes), kWidth);
      body += label(kLeft + along * kWidth, kMargin - 8, "middle", text, colour);
    };
    add_line(arena, 0.1, "the arena, " + show_bytes(arena), "#222");
    add_line(needed, 0.45, "with the reserve, " + show_bytes(needed), "#00796b");
    if (capacity > 0) {
      add_line(std::min(capacity, top), 0.82,
               fmt::format("the device's capacity, {}{}", show_bytes(capacity),
                           is_to_scale ? "" : " (not to scale)"),
               "#c62828");
    }
    const double last_tick = is_to_scale ? top : needed;
    for (const double bytes : {0.0, last_tick / 2, last_tick})
      body += label(kLeft - 6, y_of(bytes) + 3, "end", show_bytes(bytes));
    return chart("memory", kHeight, body);
  }

  // Nodes that differ only in the numbers of their scopes share a row.
  std::string graph() const {
    const std::map<std::string, Row> collectives = collectives_by_name(data_);
    std::vector<Row> rows = {
        {"node", "copies", "op", "stage", "sharding", "local shape", "collectives"}};
    std::map<Row, size_t> numbers;
    std::map<std::string, int> seen_in_scope;
    std::vector<int> copies = {0};
    std::vector<double> y_of_row = {0};
    std::map<int, double> y_of_node;
    double height = kLineHeight;
    std::string arcs;
    for (const Decision& node : planned_.decisions) {
      const std::string scope = node.name.substr(0, node.name.rfind('.') + 1);
      const std::string sharding = describe(TensorLayout{.dims = node.layout.dims});
      const Row key = {without_numbers(scope), node.op,
                       std::to_string(seen_in_scope[scope + node.op]++), sharding};
      if (!numbers.contains(key) && rows.size() > kMostNodes) continue;
      const auto [entry, is_new] = numbers.try_emplace(key, rows.size());
      const size_t row = entry->second;
      if (is_new) {
        const auto found = collectives.find(node.name);
        rows.push_back(
            {node.name, "", node.op + (node.recompute ? ", recomputed" : ""),
             std::to_string(node.stage), sharding, to_string(local_shape(node.layout, {})),
             found == collectives.end() ? "" : fmt::to_string(fmt::join(found->second, ", "))});
        copies.push_back(0);
        y_of_row.push_back(height + kLineHeight / 2);
        height += wrap_cells(rows.back());
      }
      y_of_node[node.node] = y_of_row[row];
      if (is_new) arcs += arcs_into(node, y_of_node);
      rows[row][1] = std::to_string(++copies[row]);
    }
    const size_t left_out = planned_.decisions.size() - y_of_node.size();
    return fmt::format(
        "<p>{} A repeated node is shown once.{}</p>\n"
        "<div class=\"wide\"><div id=\"graph\"><svg viewBox=\"0 0 120 "
        "{}\">{}</svg>{}</div></div>\n",
        kShardingKey, left_out > 0 ? fmt::format(" The last {} nodes are left out.", left_out) : "",
        height, arcs, table_of_markup(rows));
  }

  std::string arcs_into(const Decision& node, const std::map<int, double>& y_of_node) const {
    const double y = y_of_node.at(node.node);
    std::string arcs;
    for (int input : planned_.graph->nodes[node.node].inputs) {
      const int from = planned_.graph->values[input].node;
      if (!y_of_node.contains(from)) continue;
      const double x = 108 - std::min(5 * std::sqrt(std::abs(y - y_of_node.at(from))), 135.0);
      arcs += fmt::format(
          R"(<path fill="none" stroke="#888" d="M108 {0}C{1:.0f} {0} {1:.0f} {2} 108 {2}"/>)",
          y_of_node.at(from), x, y);
    }
    return arcs + fmt::format(R"(<circle cx="108" cy="{}" r="4" fill="{}"/>)", y,
                              kColours[node.stage % kColours.size()]);
  }

  const PlanSummary& summary_;
  const Explanation& why_;
  const Planned& planned_;
  const PlanData& data_;
  double end_ = 1e-9;
};

}  // namespace

std::string PlanSummary::to_html() const { return Page(*this).write(); }

}  // namespace shardwright::internal
