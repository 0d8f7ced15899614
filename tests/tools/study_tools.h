// Runs `fargpu gemm`, `plan` and `run` for their tests.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "tests/support/files.h"
#include "tests/support/process.h"

namespace fargpu::test {

using Words = std::vector<std::string>;

inline Outcome run_tool(Words words, const Environment& environment = {}) {
  words.insert(words.begin(), built("bin/fargpu"));
  return run(words, environment);
}

inline std::string tool_results(const Words& words, const Environment& environment = {}) {
  const Outcome outcome = run_tool(words, environment);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.err, "");
  return outcome.out;
}

inline std::string tool_complaint(const Words& words, int status, const Environment& environment = {}) {
  const Outcome outcome = run_tool(words, environment);
  EXPECT_EQ(outcome.status, status) << outcome.err;
  EXPECT_EQ(outcome.out, "");
  EXPECT_EQ(outcome.err.find('\n'), outcome.err.size() - 1) << outcome.err;
  return outcome.err;
}

// What Python's own parsers make of `input`.
inline std::string read_by_python(const std::string& input, const std::string& script) {
  const Outcome outcome =
      run({FARGPU_PYTHON, "-c", "import csv, json, sys, xml.etree.ElementTree as xml\n" + script}, {}, input);
  EXPECT_EQ(outcome.err, "") << input;
  return outcome.out;
}

inline std::string labels_of(const std::string& svg_file) {
  return read_by_python(read_file(svg_file), "print(*xml.parse(sys.stdin).getroot().itertext())");
}

}  // namespace fargpu::test
