// Follows objects to their libraries as the dynamic linker would under `fargpu run`, and notes what they need.
#pragma once

#include <deque>

#include "tools/check/function_list.h"
#include "tools/check/object.h"

namespace fargpu::tools {

class Survey {
 public:
  // What the objects call in one of fargpu's libraries.
  struct Use {
    std::set<std::string> supported;
    std::set<std::string> unsupported;
    std::map<std::string, std::set<std::string>> by_reason;  // The same names.
  };

  // A package's modules load one by one, and often after another package has loaded their libraries. So for it, a
  // library that is not found is only noted.
  Survey(const FunctionList& functions, const std::vector<std::string>& files, bool is_package);

  size_t objects() const { return visited_.size(); }

  std::map<std::string, Use> uses;  // By soname.
  std::set<std::string> notes;
  std::set<std::string> problems;  // Each stops the program, or its first CUDA call.

 private:
  struct Visit {
    std::string path;
    Object object;
    std::vector<std::string> rpaths;  // Its own, then those of the objects that led to it.
  };

  bool add(const std::string& path, const std::vector<std::string>& inherited);
  void follow(const Visit& visit, const std::string& library);
  bool search(const Visit& visit, const std::string& library);
  void judge_runtime(const Visit& visit);
  void judge_imports(const Visit& visit);
  void note_call(const std::string& name, const FunctionList::Function& function);

  const FunctionList& functions_;
  const bool is_package_;
  const std::map<std::string, std::string> system_;
  std::deque<Visit> visited_;
  std::set<std::string> paths_;
  std::set<std::string> sonames_;
  std::set<std::string> exports_;
};

}  // namespace fargpu::tools
