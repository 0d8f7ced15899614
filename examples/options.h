// The command lines of the larger examples.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

// A mistake in how the program was started. what() gives the cause, then the remedy.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Without surrounding white space, and fit for one line of a message.
inline std::string trim(const std::string& typed) {
  const size_t first = typed.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return {};
  std::string word = typed.substr(first, typed.find_last_not_of(" \t\r\n") - first + 1);
  for (char& letter : word) letter = std::iscntrl(letter & 0xff) ? '?' : letter;
  return word;
}

// And in lower case.
inline std::string tidy(const std::string& typed) {
  std::string word = trim(typed);
  for (char& letter : word) letter = static_cast<char>(std::tolower(letter & 0xff));
  return word;
}

// Reads `--name VALUE` and `--name=VALUE`, and answers --help. Its members throw UsageError.
class Options {
 public:
  struct Known {
    std::string name;
    std::string fallback;
    std::string help;
  };

  Options(int argc, char** argv, const std::vector<Known>& known) {
    for (const Known& option : known) values_[option.name] = option.fallback;
    for (int i = 1; i < argc; ++i) {
      const std::string word = trim(argv[i]);
      if (tidy(word) == "--help" || word == "-h") {
        std::printf("Usage: %s [--OPTION VALUE]...\n", argv[0]);
        for (const Known& one : known) {
          std::printf("  %-13s%s (default: %s)\n", one.name.c_str(), one.help.c_str(), one.fallback.c_str());
        }
        std::exit(EXIT_SUCCESS);
      }
      const size_t equals = word.find('=');
      const auto found = values_.find(tidy(word.substr(0, equals)));
      if (found == values_.end()) throw UsageError("there is no option \"" + word + "\"; see --help");
      if (equals == std::string::npos && ++i == argc) throw UsageError(word + " needs a value; see --help");
      found->second = trim(equals == std::string::npos ? argv[i] : word.substr(equals + 1));
    }
  }

  std::string word(const std::string& name) const { return tidy(values_.at(name)); }

  size_t choice(const std::string& name, const std::vector<std::string>& choices) const {
    std::string all;
    for (size_t i = 0; i < choices.size(); ++i) {
      if (tidy(choices[i]) == word(name)) return i;
      all += (i == 0 ? "" : i + 1 == choices.size() ? " or " : ", ") + choices[i];
    }
    reject(name, "use " + all);
  }

  bool yes(const std::string& name) const {
    const auto among = [&](const std::vector<std::string>& words) {
      return std::count(words.begin(), words.end(), word(name)) != 0;
    };
    if (among({"yes", "on", "true", "1"})) return true;
    if (among({"no", "off", "false", "0"})) return false;
    reject(name, "use yes or no");
  }

  long count(const std::string& name, long least, long most) const {
    const std::string& digits = values_.at(name);
    char* end = nullptr;
    const long number = std::strtol(digits.c_str(), &end, 10);
    if (digits.empty() || *end != '\0' || number < least || number > most) {
      reject(name, "use a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    }
    return number;
  }

  [[noreturn]] void reject(const std::string& name, const std::string& remedy) const {
    throw UsageError(name + " is \"" + values_.at(name) + "\": " + remedy);
  }

 private:
  std::map<std::string, std::string> values_;
};

// Runs a program's body, which says whether its results were right. The status is 1 for a wrong result or a failure,
// and 2 for a UsageError.
template <class Body>
int exit_status(const char* program, Body body) {
  try {
    return body() ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", program, error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
