// Usage: FUZZER [-LIBFUZZER_OPTION]... [FOLDER | FILE...]
// A folder that does not exist starts with the seeds, as does the temporary one that stands in for none.
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "tests/fuzz/target.h"
#include "tests/support/files.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*run)(const uint8_t* data, size_t size));

int main(int argc, char** argv) {
  using namespace fargpu;
  // Static, since libFuzzer ends with exit().
  static const test::TempFolder scratch;
  static std::string corpus = scratch / "corpus";
  static std::vector<char*> words(argv, argv + argc);
  const auto path = std::find_if(words.begin() + 1, words.end(), [](const char* word) { return word[0] != '-'; });
  if (path != words.end()) {
    corpus = *path;
  } else {
    words.push_back(corpus.data());
  }
  if (::mkdir(corpus.c_str(), 0700) == 0) {
    size_t number = 0;
    for (const std::string& seed : fuzz::make_seeds()) std::ofstream(text("{}/seed-{}", corpus, ++number)) << seed;
  }
  argc = static_cast<int>(words.size());
  argv = words.data();
  return LLVMFuzzerRunDriver(&argc, &argv, [](const uint8_t* data, size_t size) {
    fuzz::try_input(std::as_bytes(std::span(data, size)));
    return 0;
  });
}
