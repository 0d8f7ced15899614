// `fargpu check`: what a program or a Python package needs, and what of that fargpu lacks.
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "common/error.h"
#include "common/spawn.h"
#include "tools/check/places.h"
#include "tools/check/survey.h"
#include "tools/commands.h"

namespace fargpu::tools {
namespace {

Option python_option() { return {"--python", "PROGRAM", "The interpreter whose packages to search", "python3"}; }

struct Subject {
  std::vector<std::string> files;
  bool is_package = false;
};

Subject find_path(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || ::access(path.c_str(), R_OK) != 0) {
    throw Error(text("cannot read \"{}\": {}; check the path", path, errno_text(errno)));
  }
  if (S_ISDIR(status.st_mode)) return {files_in(path), true};
  if (!read_object(path)) {
    throw Error(text("\"{}\" is not an x86-64 program or library; for a script, name the packages that it uses", path));
  }
  return {{path}, false};
}

// A bare name is a program in PATH, else a package, else a file here. A package's script has the package's name.
Subject find_subject(const std::string& name, const Input& python) {
  if (name.find('/') != std::string::npos || name.starts_with('.')) return find_path(name);
  if (const std::string program = find_program(name); read_object(program)) return {{program}, false};
  const bool is_here = ::access(name.c_str(), F_OK) == 0;
  if (is_here && read_object(name)) return {{name}, false};
  const std::string interpreter = python.value().find('/') == std::string::npos ? python.value() : python.path();
  if (std::vector<std::string> files = find_package(name, interpreter); !files.empty()) return {files, true};
  if (is_here) return find_path(name);
  throw Error(
      text("\"{}\" is neither a program nor a package of {}; check the name, or give --python", name, python.value()));
}

std::string wrapped(const std::set<std::string>& names) {
  constexpr size_t kWidth = 100;
  std::string lines;
  size_t column = kWidth;
  for (const std::string& name : names) {
    if (column + 1 + name.size() > kWidth) lines += "\n   ", column = 3;
    lines += ' ';
    lines += printable(name);
    column += 1 + name.size();
  }
  return lines;
}

std::string counted(size_t count, const char* noun) { return text("{} {}{}", count, noun, count == 1 ? "" : "s"); }

std::string report(const std::string& name, const Survey& survey) {
  std::string lines = text("{}: read {}\n", name, counted(survey.objects(), "object"));
  size_t unsupported = 0;
  for (const auto& [library, use] : survey.uses) {
    lines += text("  {}: {}", library, counted(use.supported.size() + use.unsupported.size(), "function"));
    if (!use.unsupported.empty()) lines += text(", {} unsupported:", use.unsupported.size());
    for (const auto& [reason, names] : use.by_reason) {
      lines += wrapped(names) + (reason.empty() ? "" : text("\n      ({})", reason));
    }
    lines += '\n';
    unsupported += use.unsupported.size();
  }
  if (survey.uses.empty()) lines += "  It links to none of the libraries that fargpu replaces.\n";
  for (const std::string& note : survey.notes) lines += text("note: {}\n", printable(note));
  for (const std::string& problem : survey.problems) lines += text("problem: {}\n", printable(problem));
  if (!survey.problems.empty()) return lines + text("{} has parts that cannot run under fargpu.\n", name);
  return lines + text("Nothing stops {} from starting.{}\n", name,
                      unsupported == 0 ? "" : " An unsupported function fails only if it is called.");
}

int check(const Arguments& arguments) {
  if (arguments.operands.size() != 1 || arguments.operands.front().empty()) {
    throw Error("name one program or package; write `fargpu check [OPTIONS] PROGRAM|PYTHON_PACKAGE`");
  }
  const std::string& name = arguments.operands.front();
  const FunctionList functions(installed("lib"));
  const Subject subject = find_subject(name, arguments.options.at(python_option().name));
  const Survey survey(functions, subject.files, subject.is_package);
  std::fputs(report(printable(name), survey).c_str(), stdout);
  return survey.problems.empty() ? 0 : 1;
}

}  // namespace

Command check_command() {
  return {.name = "check",
          .summary = "Say what a program or Python package needs, and what fargpu lacks",
          .options = {python_option()},
          .operands = "PROGRAM|PYTHON_PACKAGE",
          .footer = "It runs none of their code. The status is 0 if nothing stops them from starting, and else 1.",
          .examples = {"fargpu check ./program", "fargpu check torch"},
          .run = check};
}

}  // namespace fargpu::tools
